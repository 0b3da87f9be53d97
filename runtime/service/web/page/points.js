// Alignment from point pairs, which the user marks on a still image from each camera.
import { enqueueAlignmentEdit } from "./alignment.js";
import { fetchFrame, getElement, getMode, queryAll, showMessage, statusStore } from "./common.js";
import { PointEditor } from "./point_editor.js";

const UNWARPED_VIEWS = ["own-ir", "own-rgb"];
const CAPTURE_WIDTH_PX = 2560;
const CAPTURE_TIMEOUT_SECONDS = 60;

const messageElement = getElement("alignment-message");
// Each entry contains both editors' points from before one edit.
const undoStack = [];
const editors = ["thermal-canvas", "visible-canvas"].map(
  (id) => new PointEditor(getElement(id), pushUndoState, selectPair),
);
const [thermalEditor, visibleEditor] = editors;

function pushUndoState() {
  undoStack.push(structuredClone(editors.map((editor) => editor.points)));
}

// An `index` of null clears the selection.
function selectPair(index) {
  for (const editor of editors) {
    editor.selectedIndex = index;
    editor.draw();
  }
  const deleteButton = getElement("delete-pair");
  deleteButton.disabled = index === null;
  deleteButton.textContent = index === null ? "Delete pair" : `Delete pair ${index + 1}`;
}

function setPoints([thermalPoints, visiblePoints]) {
  thermalEditor.points = thermalPoints;
  visibleEditor.points = visiblePoints;
  selectPair(null);
}

let isCapturing = false;

async function captureStillImages() {
  if (isCapturing) return;
  isCapturing = true;
  const statusElement = getElement("capture-status");
  try {
    const frame = await fetchFrame(UNWARPED_VIEWS, CAPTURE_WIDTH_PX, "", CAPTURE_TIMEOUT_SECONDS);
    if (frame.views.length < 2) {
      throw new Error("Marking points needs both cameras. Wait for them to come back.");
    }
    [thermalEditor.bitmap, visibleEditor.bitmap] = frame.bitmaps;
    const captureTime = new Date().toLocaleTimeString();
    statusElement.textContent = `Not live. These pictures were frozen at ${captureTime}.`;
    selectPair(null);
  } catch (error) {
    if (thermalEditor.bitmap) showMessage(messageElement, error.message, true);
    else statusElement.textContent = error.message;
  }
  isCapturing = false;
}

getElement("capture-images").onclick = captureStillImages;
statusStore.listeners.push((rig) => {
  if (rig && getMode() === "points" && !thermalEditor.bitmap) captureStillImages();
});
addEventListener("hashchange", () => {
  if (getMode() === "points" && !thermalEditor.points.length) captureStillImages();
});

queryAll("#point-editors figure").forEach((figure, index) => {
  for (const button of figure.querySelectorAll("[data-zoom]")) {
    button.onclick = () => editors[index].zoomBy(Number(button.dataset.zoom));
  }
});

getElement("undo-point").onclick = () => {
  if (undoStack.length) setPoints(undoStack.pop());
};

getElement("clear-points").onclick = () => {
  pushUndoState();
  setPoints([[], []]);
};

getElement("delete-pair").onclick = () => {
  pushUndoState();
  const remainingPoints = editors.map(({ points, selectedIndex }) =>
    points.filter((_, index) => index !== selectedIndex),
  );
  setPoints(remainingPoints);
};

getElement("apply-points").onclick = async () => {
  const thermalPoints = thermalEditor.points;
  const visiblePoints = visibleEditor.points;
  if (thermalPoints.length !== visiblePoints.length) {
    const pairNumber = Math.min(thermalPoints.length, visiblePoints.length) + 1;
    const camera = thermalPoints.length < visiblePoints.length ? "thermal" : "visible";
    const problem = `Pair ${pairNumber} has no mark in the ${camera} picture.`;
    showMessage(messageElement, `${problem} Add it, or delete that pair.`, true);
    return;
  }
  showMessage(messageElement, "Aligning…");
  const pointPairs = thermalPoints.map((point, index) => [...point, ...visiblePoints[index]]);
  const hasSucceeded = await enqueueAlignmentEdit({ action: "points", points: pointPairs });
  // The server's `describe_worst_pair` identifies the pair with the largest error.
  const worstPairMatch = messageElement.textContent.match(/Pair (\d+)/);
  if (worstPairMatch) selectPair(worstPairMatch[1] - 1);
  if (!hasSucceeded) return;
  // The nudge mode shows the result in the live view.
  getElement("show-fused").checked = true;
  location.hash = "nudge";
};
