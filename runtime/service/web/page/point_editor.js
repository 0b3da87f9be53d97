// A still image on which touch or mouse input can zoom, pan, and add or drag numbered points.
// Image coordinates are fractions of the image's width and height. Viewport coordinates are
// fractions of the canvas's width and height.
import { clamp } from "./common.js";

// A press within this distance of a point, in CSS pixels, grabs that point.
const HIT_RADIUS_PX = 22;
// A press that moves less than this distance, in CSS pixels, is a tap.
const DRAG_THRESHOLD_PX = 6;
const MAX_ZOOM = 16;

export class PointEditor {
  bitmap = null;
  points = []; // in image coordinates
  selectedIndex = null;
  #canvas;
  #onBeforeChange;
  #onSelect;
  #zoom = 1;
  #viewportOrigin = [0, 0]; // the top left corner of the viewport, in image coordinates
  #pointerPositions = new Map(); // viewport coordinates by pointer ID
  #gesture = null; // the current single-pointer tap or drag

  // `onBeforeChange` is called before each edit of `points`. `onSelect` receives a point's index.
  constructor(canvas, onBeforeChange, onSelect) {
    this.#canvas = canvas;
    this.#onBeforeChange = onBeforeChange;
    this.#onSelect = onSelect;
    canvas.onpointerdown = (event) => this.#handlePointerDown(event);
    canvas.onpointermove = (event) => this.#handlePointerMove(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.#handlePointerEnd(event);
    canvas.addEventListener("wheel", (event) => this.#handleWheel(event));
    for (const type of ["touchstart", "touchmove"]) {
      canvas.addEventListener(type, (event) => this.#handleTouch(event), { passive: false });
    }
    new ResizeObserver(() => this.draw()).observe(canvas);
  }

  // Multiplies the zoom by `factor`. The viewport position `anchor` stays fixed.
  zoomBy(factor, anchor = [0.5, 0.5]) {
    const imagePoint = this.#toImagePoint(anchor);
    this.#zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    this.#panTo(imagePoint, anchor);
  }

  draw() {
    const canvas = this.#canvas;
    const { bitmap } = this;
    if (!bitmap || !canvas.clientWidth) return;
    const scale = devicePixelRatio;
    const width = Math.round(canvas.clientWidth * scale);
    const height = Math.round((width * bitmap.height) / bitmap.width);
    Object.assign(canvas, { width, height });
    const context = canvas.getContext("2d");
    const toCanvasPoint = ([x, y]) => [
      (x - this.#viewportOrigin[0]) * this.#zoom * width,
      (y - this.#viewportOrigin[1]) * this.#zoom * height,
    ];
    context.drawImage(bitmap, ...toCanvasPoint([0, 0]), width * this.#zoom, height * this.#zoom);
    context.font = `bold ${15 * scale}px system-ui, sans-serif`;
    this.points.forEach((point, index) => {
      const [x, y] = toCanvasPoint(point);
      const marker = new Path2D();
      marker.arc(x, y, 10 * scale, 0, 2 * Math.PI);
      marker.rect(x - scale / 2, y - scale / 2, scale, scale);
      const labelPosition = [x + 12 * scale, y - 8 * scale];
      // The black outline provides contrast on any background.
      Object.assign(context, { strokeStyle: "#000", lineWidth: 4 * scale });
      context.stroke(marker);
      context.strokeText(index + 1, ...labelPosition);
      const color = index === this.selectedIndex ? "#40c0ff" : "#ffa040";
      Object.assign(context, { strokeStyle: color, fillStyle: color, lineWidth: 2 * scale });
      context.stroke(marker);
      context.fillText(index + 1, ...labelPosition);
    });
  }

  #getViewportPosition({ clientX, clientY }) {
    const rect = this.#canvas.getBoundingClientRect();
    return [(clientX - rect.left) / rect.width, (clientY - rect.top) / rect.height];
  }

  #toImagePoint(position) {
    return position.map((coordinate, axis) => this.#viewportOrigin[axis] + coordinate / this.#zoom);
  }

  // Returns the distance between two viewport positions, in CSS pixels.
  #computeDistancePx(first, second) {
    const { clientWidth, clientHeight } = this.#canvas;
    return Math.hypot((first[0] - second[0]) * clientWidth, (first[1] - second[1]) * clientHeight);
  }

  // Moves `imagePoint` as close to the viewport `position` as the image's borders allow.
  #panTo(imagePoint, position) {
    this.#viewportOrigin = imagePoint.map((coordinate, axis) =>
      clamp(coordinate - position[axis] / this.#zoom, 0, 1 - 1 / this.#zoom),
    );
    this.draw();
  }

  #handleWheel(event) {
    // At the minimum zoom, scrolling down scrolls the page.
    if (this.#zoom === 1 && event.deltaY > 0) return;
    event.preventDefault();
    this.zoomBy(Math.exp(-event.deltaY / 300), this.#getViewportPosition(event));
  }

  // A single touch scrolls the page, unless it has grabbed a point or the image is zoomed in.
  #handleTouch(event) {
    const hasGrabbedPoint = this.#gesture?.grabbedIndex >= 0;
    if (hasGrabbedPoint || this.#zoom > 1 || event.touches.length > 1) event.preventDefault();
  }

  #handlePointerDown(event) {
    if (!this.bitmap || event.button) return;
    const startPosition = this.#getViewportPosition(event);
    const startPoint = this.#toImagePoint(startPosition);
    this.#canvas.setPointerCapture(event.pointerId);
    this.#pointerPositions.set(event.pointerId, startPosition);
    const grabbedIndex = this.points.findLastIndex(
      (point) => this.#computeDistancePx(point, startPoint) * this.#zoom < HIT_RADIUS_PX,
    );
    const grabbedPoint = this.points[grabbedIndex];
    const gesture = { startPosition, startPoint, grabbedIndex, grabbedPoint, isDrag: false };
    this.#gesture = this.#pointerPositions.size === 1 ? gesture : null;
  }

  #handlePointerMove(event) {
    const previousPosition = this.#pointerPositions.get(event.pointerId);
    if (!previousPosition) return;
    const position = this.#getViewportPosition(event);
    this.#pointerPositions.set(event.pointerId, position);
    const pinchAnchor = [...this.#pointerPositions.values()].find((other) => other !== position);
    if (pinchAnchor) {
      const previousDistance = this.#computeDistancePx(previousPosition, pinchAnchor) || 1;
      this.zoomBy(this.#computeDistancePx(position, pinchAnchor) / previousDistance, pinchAnchor);
      return;
    }
    const gesture = this.#gesture;
    if (!gesture) return;
    if (!gesture.isDrag) {
      if (this.#computeDistancePx(position, gesture.startPosition) < DRAG_THRESHOLD_PX) return;
      if (gesture.grabbedPoint) this.#onBeforeChange();
      gesture.isDrag = true;
    }
    if (!gesture.grabbedPoint) {
      this.#panTo(gesture.startPoint, position);
      return;
    }
    // The point moves by the pointer's displacement, so that a finger need not cover the point.
    const pointerPoint = this.#toImagePoint(position);
    this.points[gesture.grabbedIndex] = gesture.grabbedPoint.map((coordinate, axis) =>
      clamp(coordinate + pointerPoint[axis] - gesture.startPoint[axis], 0, 1),
    );
    this.#onSelect(gesture.grabbedIndex);
  }

  // A tap selects the grabbed point, or otherwise adds a point.
  #handlePointerEnd(event) {
    const gesture = this.#gesture;
    this.#pointerPositions.delete(event.pointerId);
    this.#gesture = null;
    if (!gesture || gesture.isDrag || event.type !== "pointerup") return;
    if (gesture.grabbedPoint) {
      this.#onSelect(gesture.grabbedIndex);
      return;
    }
    this.#onBeforeChange();
    this.points.push(gesture.startPoint);
    this.#onSelect(this.points.length - 1);
  }
}
