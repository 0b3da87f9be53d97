// Status polling: the list of all rigs, and the selected rig's states and statistics.
import {
  CAMERA_LABELS,
  createElement,
  getElement,
  getRigName,
  renderList,
  sendRequest,
  sleep,
  statusStore,
} from "./common.js";

const POLL_INTERVAL_MS = 500;

// Returns the warnings for the status `rig` as [summary, optional reason], most severe first.
function collectWarnings(rig) {
  if (rig.error) return [["Stopped", rig.error]];
  const warnings = [];
  const zones = Object.entries(rig.zones);
  for (const [name, zone] of zones) {
    for (const alarm of zone.alarms) warnings.push([`Alarm: ${alarm} in ${name}`]);
  }
  for (const [key, { state, reason }] of Object.entries(rig.cameras)) {
    if (state !== "ok") warnings.push([`${CAMERA_LABELS[key]} camera ${state}`, reason]);
  }
  if (rig.alignment?.reason) {
    const summary = rig.alignment.state === "searching" ? "Not aligned" : "Camera moved";
    warnings.push([summary, rig.alignment.reason]);
  }
  if (rig.detector?.reason) warnings.push(["Detector down", rig.detector.reason]);
  for (const [name, zone] of zones) {
    if (zone.fault) warnings.push([`Zone ${name} is blind`, zone.fault]);
  }
  for (const [name, sink] of Object.entries(rig.sinks)) {
    const summary = sink.up ? "An output is limited" : "An output is down";
    if (sink.reason) warnings.push([summary, `${name}: ${sink.reason}`]);
  }
  if (rig.gpu_fault) warnings.push(["Running on the CPU", rig.gpu_fault]);
  if (rig.overloaded) warnings.push(["Overloaded", "this machine is skipping frames"]);
  if (rig.preparing) warnings.push(["Preparing", "the engine may take minutes, once"]);
  return warnings.length || rig.fusing ? warnings : [["No picture"]];
}

const joinNonEmpty = (parts) => parts.filter(Boolean).join(": ");

function createRigLink({ name, warning }) {
  const properties = {
    href: `?rig=${encodeURIComponent(name)}`,
    className: warning ? "has-warning" : "",
    ariaCurrent: name === getRigName() ? "page" : null,
  };
  const stateElement = createElement("small", {}, warning ?? "Fusing");
  return createElement("a", properties, createElement("b", {}, name), stateElement);
}

function showRigList(summaries) {
  const container = getElement("rig-list");
  container.hidden = summaries.length === 1 && summaries[0].name === getRigName();
  renderList(container, summaries, createRigLink);
}

// `component` is "ir", "rgb", "alignment" or "detector".
function showComponentStatus(component, state, description, reason) {
  const container = getElement(`${component}-status`);
  const stateElement = container.querySelector("output");
  stateElement.textContent = stateElement.className = state ?? "unknown";
  const details = reason?.includes(description) ? reason : joinNonEmpty([description, reason]);
  container.querySelector("small").textContent = details;
}

function describeAlignment({ alignment, editing }) {
  if (alignment?.state !== "searching") {
    return alignment?.reason ?? (editing.unsaved ? "Not saved yet" : null);
  }
  const { tries: attemptCount, why_not: failureReason } = alignment;
  if (!attemptCount) return "Aligning the cameras: looking at the scene.";
  return `Try ${attemptCount} failed. ${failureReason} It tries again as the scene changes.`;
}

// Shows the status `rig`, or `errorMessage` if `rig` is null.
function showRigStatus(rig, errorMessage) {
  for (const key of Object.keys(CAMERA_LABELS)) {
    const camera = rig?.cameras[key];
    showComponentStatus(key, camera?.state, camera?.name, camera?.reason);
  }
  showComponentStatus("alignment", rig?.alignment?.state, rig && describeAlignment(rig));
  const detector = rig?.detector;
  getElement("detector-status").hidden = !detector;
  const description = detector?.engine && `${detector.engine}, ${detector.fps.toFixed(1)} fps`;
  showComponentStatus("detector", detector?.up ? "ok" : "down", description, detector?.reason);
  for (const key of ["fps", "latency_ms", "skew_ms"]) {
    getElement(key).textContent = rig?.fusing ? rig.recent[key].toFixed(1) : "–";
  }
  getElement("engine").textContent = rig?.engine ?? "";

  const banner = getElement("warning");
  banner.textContent = rig ? collectWarnings(rig).map(joinNonEmpty).join("\n") : errorMessage;
  banner.hidden = !banner.textContent;
}

function fetchRigStatuses() {
  return sendRequest("status", (response) => response.json(), { timeoutSeconds: 6 });
}

export async function pollStatus() {
  // The names are retained, so that the list of rigs remains after a failed request.
  let rigNames = [];
  for (; ; await sleep(POLL_INTERVAL_MS)) {
    if (document.hidden) continue;
    let selectedRig = null;
    let errorMessage = null;
    try {
      const rigs = await fetchRigStatuses();
      rigNames = rigs.map(({ name }) => name);
      if (getRigName() === null) {
        history.replaceState(null, "", `?rig=${encodeURIComponent(rigNames[0])}${location.hash}`);
      }
      selectedRig = rigs.find(({ name }) => name === getRigName()) ?? null;
      errorMessage = `There is no rig ${getRigName()} here. Choose one above.`;
      showRigList(rigs.map((rig) => ({ name: rig.name, warning: collectWarnings(rig)[0]?.[0] })));
    } catch (error) {
      errorMessage = error.message;
      showRigList(rigNames.map((name) => ({ name, warning: "Unknown" })));
    }
    getElement("rig-name").textContent = getRigName();
    document.title = getRigName() ? `${getRigName()} · duskfuse` : "duskfuse";
    statusStore.rig = selectedRig;
    showRigStatus(selectedRig, errorMessage);
    for (const listener of statusStore.listeners) listener(selectedRig);
  }
}
