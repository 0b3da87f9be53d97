// Manual adjustment of the alignment, and the undo, search and save buttons.
import {
  getElement,
  getMode,
  postJson,
  postSaveRequest,
  queryAll,
  statusStore,
} from "./common.js";

const COARSE_STEP_FACTOR = 10;

const messageElement = getElement("alignment-message");

// Edits are serialized, so that each of several rapid clicks takes effect.
let editQueue = Promise.resolve();

// Posts `edit` after all earlier edits, and resolves to true on success.
export function enqueueAlignmentEdit(edit) {
  editQueue = editQueue.then(() => postJson("alignment", edit, messageElement));
  return editQueue;
}

function applyAdjustment(button, isCoarse) {
  const { parameter, step } = button.dataset;
  const identityValue = parameter === "zoom" || parameter === "widen" ? 1 : 0;
  const stepFactor = isCoarse || getElement("coarse-step").checked ? COARSE_STEP_FACTOR : 1;
  return enqueueAlignmentEdit({ action: "nudge", [parameter]: identityValue + step * stepFactor });
}

for (const button of queryAll("[data-parameter]")) {
  button.onclick = () => applyAdjustment(button, false);
}

// Key repeats are dropped while an edit is pending, so that movement stops on key release.
let pendingKeyCount = 0;
addEventListener("keydown", async (event) => {
  const button = queryAll("[data-key]").find(({ dataset }) => dataset.key === event.key);
  if (!button || getMode() !== "nudge" || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (event.repeat && pendingKeyCount) return;
  pendingKeyCount += 1;
  await applyAdjustment(button, event.shiftKey);
  pendingKeyCount -= 1;
});

getElement("undo-alignment").onclick = () => enqueueAlignmentEdit({ action: "undo" });
getElement("search-alignment").onclick = () => enqueueAlignmentEdit({ action: "search" });
getElement("save-alignment").onclick = () =>
  editQueue.then(() => postSaveRequest("alignment", { action: "save" }, messageElement));

statusStore.listeners.push((rig) => {
  getElement("unsaved-notice").hidden = !rig?.editing.unsaved;
  getElement("search-alignment").hidden =
    !rig?.editing.can_search || rig.alignment.state === "searching";
});
