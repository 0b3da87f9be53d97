// The zone overlay and the zone editor. Vertices are in pixels of the visible camera.
import {
  clamp,
  createElement,
  getElement,
  getMode,
  postSaveRequest,
  showMessage,
  statusStore,
} from "./common.js";
import {
  canvas,
  context,
  currentFrame,
  drawFrame,
  drawLabel,
  getCanvasScale,
  getNormalizedPosition,
  overlayRenderers,
} from "./live_view.js";

// A press within this distance of a vertex, in CSS pixels, grabs that vertex.
const HIT_RADIUS_PX = 22;
const ZONE_COLORS = { watching: "#40c0ff", blind: "#97a1b5" };

const messageElement = getElement("zone-message");
const nameInput = getElement("zone-name");
const classesInput = getElement("zone-classes");
const celsiusInput = getElement("zone-celsius");

// These are the polygon that is being edited, and the index of its grabbed vertex or -1.
let vertices = [];
let grabbedIndex = -1;

// `visible_from_output` only scales and translates, so each axis is independent.
function getAxisTransform(axis) {
  const row = currentFrame.visible_from_output[axis];
  return { scale: row[axis], offset: row[2] };
}

function toVisiblePoint(normalizedPosition) {
  return normalizedPosition.map((fraction, axis) => {
    const { scale, offset } = getAxisTransform(axis);
    return Math.round((fraction * currentFrame.size[axis] - 0.5) * scale + offset);
  });
}

function toCanvasPoint(vertex) {
  return vertex.map((coordinate, axis) => {
    const { scale, offset } = getAxisTransform(axis);
    return (((coordinate - offset) / scale + 0.5) * canvas.width) / currentFrame.size[0];
  });
}

// Draws the outline of `polygon` with `label` at its top vertex, and returns its canvas points.
function drawPolygon(polygon, color, label) {
  const scale = getCanvasScale();
  const points = polygon.map(toCanvasPoint);
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.closePath();
  Object.assign(context, { lineWidth: 2 * scale, strokeStyle: color });
  context.stroke();
  const [x, y] = points.reduce((top, point) => (point[1] < top[1] ? point : top));
  drawLabel(label, Math.max(x, 0) + 6 * scale, Math.max(y, 0) + 20 * scale, color);
  return points;
}

function drawZones() {
  if (!currentFrame.visible_from_output) return;
  for (const [name, { polygon, alarms, state }] of Object.entries(statusStore.rig?.zones ?? {})) {
    const label = [name, ...alarms].join(": ") + (state === "blind" ? " (blind)" : "");
    drawPolygon(polygon, alarms.length ? "#ff5044" : ZONE_COLORS[state], label);
  }
  if (getMode() !== "zones" || !vertices.length) return;
  const scale = getCanvasScale();
  for (const [x, y] of drawPolygon(vertices, "#ffa040", "")) {
    context.fillRect(x - 5 * scale, y - 5 * scale, 10 * scale, 10 * scale);
  }
}

overlayRenderers.push(drawZones);

const canEditPolygon = () => getMode() === "zones" && currentFrame?.visible_from_output;

function getPointerVertex(event) {
  return toVisiblePoint(getNormalizedPosition(event).map((fraction) => clamp(fraction, 0, 1)));
}

function setVertices(newVertices) {
  if (newVertices.length !== vertices.length) grabbedIndex = -1;
  vertices = newVertices;
  drawFrame();
}

canvas.addEventListener("pointerdown", (event) => {
  if (!canEditPolygon()) return;
  const [pointerX, pointerY] = toCanvasPoint(getPointerVertex(event));
  const hitRadius = HIT_RADIUS_PX * getCanvasScale();
  grabbedIndex = vertices
    .map(toCanvasPoint)
    .findLastIndex(([x, y]) => Math.hypot(x - pointerX, y - pointerY) < hitRadius);
});

function preventScrollWhileDragging(event) {
  if (getMode() === "zones" && grabbedIndex >= 0) event.preventDefault();
}

canvas.addEventListener("touchmove", preventScrollWhileDragging, { passive: false });
canvas.addEventListener("pointermove", (event) => {
  if (canEditPolygon() && grabbedIndex >= 0 && event.buttons) {
    setVertices(vertices.with(grabbedIndex, getPointerVertex(event)));
  }
});
canvas.addEventListener("click", (event) => {
  if (canEditPolygon() && grabbedIndex < 0) setVertices([...vertices, getPointerVertex(event)]);
});

// Without arguments, this clears the form.
function populateForm(name = "", { polygon = [], classes = [], above_celsius: celsius } = {}) {
  nameInput.value = name;
  classesInput.value = classes.join(", ");
  celsiusInput.value = celsius ?? "";
  setVertices(polygon);
}

// A `zone` of null deletes the zone `name`. Resolves to true on success.
const saveZone = (name, zone) => postSaveRequest("zones", { name, zone }, messageElement);

getElement("undo-vertex").onclick = () => setVertices(vertices.slice(0, -1));
getElement("clear-zone").onclick = () => populateForm();
getElement("zone-form").onsubmit = async (event) => {
  event.preventDefault();
  const classes = classesInput.value.split(",").map((name) => name.trim()).filter(Boolean);
  const celsius = celsiusInput.value === "" ? null : celsiusInput.valueAsNumber;
  if (vertices.length < 3) {
    showMessage(messageElement, "Mark three or more corners on the picture first.", true);
    return;
  }
  if (!classes.length && celsius === null) {
    const message = "Say what raises the alarm: a class, a temperature, or both.";
    showMessage(messageElement, message, true);
    return;
  }
  const zone = { polygon: vertices, classes, above_celsius: celsius };
  if (await saveZone(nameInput.value, zone)) populateForm();
};

function createZoneRow(name) {
  const createButton = (text, onclick) =>
    createElement("button", { type: "button", ariaLabel: `${text} ${name}`, onclick }, text);
  const editZone = () => populateForm(name, statusStore.rig.zones[name]);
  const deleteZone = () => {
    if (confirm(`Delete the zone ${name}, and stop its alarms?`)) saveZone(name, null);
  };
  return [
    createElement("b", {}, name),
    createButton("Edit", editZone),
    createButton("Delete", deleteZone),
  ];
}

let renderedNamesJson = null;
statusStore.listeners.push((rig) => {
  const zoneNames = Object.keys(rig?.zones ?? {});
  const classNames = rig?.editing.classes ?? [];
  const namesJson = JSON.stringify([zoneNames, classNames]);
  if (namesJson === renderedNamesJson) return;
  renderedNamesJson = namesJson;
  getElement("class-options").replaceChildren(...classNames.map((name) => new Option(name)));
  getElement("zone-list").replaceChildren(...zoneNames.flatMap(createZoneRow));
});
