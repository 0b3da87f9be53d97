// The live view: frame polling, the wipe between two views, detection boxes and the frame's age.
import {
  fetchFrame,
  getElement,
  getMode,
  getMonotonicSeconds,
  getRigName,
  sleep,
} from "./common.js";

const VIEW_LABELS = { fused: "Fused", ir: "Thermal", rgb: "Visible" };
// Each width needs about four times as many bytes as the previous width.
const REQUEST_WIDTHS_PX = [320, 640, 1280];
// One slow transfer reduces the width, and three consecutive fast transfers increase it.
const SLOW_TRANSFER_SECONDS = 0.6;
const FAST_TRANSFER_SECONDS = 0.1;
// Smaller images are upscaled to this width, so that overlays stay sharp.
const MIN_CANVAS_WIDTH_PX = 640;
const MIN_DISPLAYED_AGE_SECONDS = 1.5;
// A frame is hidden once its age exceeds one frame period by this much.
const FRAME_TIMEOUT_SECONDS = 10;

export const canvas = getElement("live-canvas");
export const context = canvas.getContext("2d");
// These functions draw on every view that has the output's geometry.
export const overlayRenderers = [];
// This is the displayed result of `fetchFrame`, or null.
export let currentFrame = null;

const wipeSlider = getElement("wipe");

function getRequestedViews() {
  if (getMode() === "nudge") return [getElement("show-fused").checked ? "fused" : "edges"];
  if (getMode() === "zones") return ["fused"];
  const leftView = getElement("left-view").value;
  return wipeSlider.valueAsNumber < 100 ? [leftView, getElement("right-view").value] : [leftView];
}

// Returns canvas pixels per CSS pixel, so that overlays have the same size on any display.
export function getCanvasScale() {
  const rect = canvas.getBoundingClientRect();
  return Math.max(canvas.width / rect.width, canvas.height / rect.height) || 1;
}

export function drawLabel(text, x, y, color = "#fff", textAlign = "left") {
  const scale = getCanvasScale();
  Object.assign(context, {
    font: `600 ${13 * scale}px system-ui, sans-serif`,
    textAlign,
    textBaseline: "bottom",
    lineWidth: 4 * scale,
    lineJoin: "round",
    strokeStyle: "#000c",
    fillStyle: color,
  });
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}

function drawWipe(rightBitmap, [leftView, rightView]) {
  const { width, height } = canvas;
  const scale = getCanvasScale();
  const fraction = wipeSlider.valueAsNumber / 100;
  const x = Math.round(width * fraction);
  if (fraction < 1) {
    const { width: sourceWidth, height: sourceHeight } = rightBitmap;
    const sourceRect = [sourceWidth * fraction, 0, sourceWidth * (1 - fraction), sourceHeight];
    context.drawImage(rightBitmap, ...sourceRect, x, 0, width - x, height);
  }
  context.fillStyle = "#ffa040";
  context.fillRect(x - scale, 0, 2 * scale, height);
  drawLabel(VIEW_LABELS[leftView], x - 8 * scale, 24 * scale, "#fff", "right");
  drawLabel(VIEW_LABELS[rightView], x + 8 * scale, 24 * scale);
}

function drawDetections({ detections, size }) {
  const outputToCanvasScale = canvas.width / size[0];
  for (const { name, confidence, box, age } of detections) {
    const scale = getCanvasScale();
    const [left, top, right, bottom] = box.map((coordinate) => coordinate * outputToCanvasScale);
    Object.assign(context, { lineWidth: 2 * scale, strokeStyle: "#6fe0a0" });
    context.strokeRect(left, top, right - left, bottom - top);
    const ageSuffix = age > 1 ? `, ${age.toFixed(0)} s ago` : "";
    const text = `${name} ${Math.round(100 * confidence)}%${ageSuffix}`;
    drawLabel(text, left, Math.max(top - 2 * scale, 16 * scale), "#6fe0a0");
  }
}

export function drawFrame() {
  if (!currentFrame) return;
  const { bitmaps, views } = currentFrame;
  const upscaleFactor = Math.max(1, MIN_CANVAS_WIDTH_PX / bitmaps[0].width);
  canvas.width = Math.round(bitmaps[0].width * upscaleFactor);
  canvas.height = Math.round(bitmaps[0].height * upscaleFactor);
  context.drawImage(bitmaps[0], 0, 0, canvas.width, canvas.height);
  if (views[0] === "edges") return;
  if (views.length > 1) {
    drawWipe(bitmaps[1], views);
  } else if (views[0] !== "fused") {
    drawLabel(VIEW_LABELS[views[0]], 8 * getCanvasScale(), 24 * getCanvasScale());
  }
  drawDetections(currentFrame);
  for (const renderOverlay of overlayRenderers) renderOverlay();
}

function setCurrentFrame(frame) {
  currentFrame?.bitmaps.forEach((bitmap) => bitmap.close());
  currentFrame = frame;
  getElement("offline-overlay").hidden = Boolean(frame);
  drawFrame();
  updateFrameAge();
}

// Covers the canvas, so that a stale frame cannot be mistaken for a live frame.
function showOfflineOverlay(message, needsLogin = false) {
  setCurrentFrame(null);
  getElement("offline-overlay").firstChild.textContent = message;
  getElement("login-button").hidden = !needsLogin;
}

function updateFrameAge() {
  const frame = currentFrame;
  const ageSeconds = frame ? frame.age + getMonotonicSeconds() - frame.responseTime : 0;
  getElement("frame-age").hidden = ageSeconds < MIN_DISPLAYED_AGE_SECONDS;
  getElement("frame-age").textContent = `${ageSeconds.toFixed(0)} s old`;
  if (frame && ageSeconds > FRAME_TIMEOUT_SECONDS + frame.period) {
    showOfflineOverlay("No picture has come for too long. The network may be down.");
  }
}

// Requests one frame at a time, so that a slow link drops frames instead of accumulating latency.
export async function pollFrames() {
  setInterval(updateFrameAge, 250);
  let widthIndex = 1;
  let fastTransferCount = 0;
  while (true) {
    if (document.hidden || getMode() === "points" || getRigName() === null) {
      showOfflineOverlay("Waiting for a picture");
      await sleep(100);
      continue;
    }
    try {
      const views = getRequestedViews();
      const requestKey = String(views);
      // After the requested views change, the same frame must be fetched again.
      const previousNumber = currentFrame?.requestKey === requestKey ? currentFrame.number : "";
      const widthPx = REQUEST_WIDTHS_PX[widthIndex];
      const frame = await fetchFrame(views, widthPx, previousNumber, FRAME_TIMEOUT_SECONDS);
      if (!frame) continue;
      setCurrentFrame({ ...frame, requestKey });
      fastTransferCount = frame.transferSeconds < FAST_TRANSFER_SECONDS ? fastTransferCount + 1 : 0;
      if (frame.transferSeconds > SLOW_TRANSFER_SECONDS) widthIndex = Math.max(widthIndex - 1, 0);
      if (fastTransferCount > 2) {
        widthIndex = Math.min(widthIndex + 1, REQUEST_WIDTHS_PX.length - 1);
        fastTransferCount = 0;
      }
    } catch (error) {
      showOfflineOverlay(error.message, error.status === 401);
      if (!error.status) widthIndex = 0;
      await sleep(500);
    }
  }
}

// Returns the pointer's [x, y] as fractions of the image, which may be letterboxed in the canvas.
export function getNormalizedPosition(event) {
  const rect = canvas.getBoundingClientRect();
  const scale = getCanvasScale();
  return [
    ((event.clientX - rect.left - rect.width / 2) * scale) / canvas.width + 0.5,
    ((event.clientY - rect.top - rect.height / 2) * scale) / canvas.height + 0.5,
  ];
}

// This is the start position of the current drag, or null.
let drag = null;

// A touch moves the wipe only after horizontal movement, because it may be the start of a scroll.
function dragWipe(event) {
  if (getMode() !== "watch" || !drag) return;
  const distanceX = Math.abs(event.clientX - drag.startX);
  const distanceY = Math.abs(event.clientY - drag.startY);
  drag.isWiping ||= event.pointerType === "mouse" || (distanceX > 12 && distanceX > 2 * distanceY);
  if (drag.isWiping) wipeSlider.value = 100 * getNormalizedPosition(event)[0];
}

canvas.addEventListener("pointerdown", (event) => {
  drag = event.button === 0 ? { startX: event.clientX, startY: event.clientY } : null;
  dragWipe(event);
});
canvas.addEventListener("pointermove", dragWipe);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (drag = null));
getElement("login-button").onclick = () => location.reload();
