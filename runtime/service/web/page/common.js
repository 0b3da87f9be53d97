// Shared utilities: DOM access, the rig and the mode in the URL, and HTTP requests.
export const CAMERA_LABELS = { ir: "Thermal", rgb: "Visible" };
const SLOW_SAVE_WARNING_MS = 3000;

export const getElement = (id) => document.getElementById(id);
export const queryAll = (selector) => [...document.querySelectorAll(selector)];
export const sleep = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));
export const getMonotonicSeconds = () => performance.now() / 1000;
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

// Replaces the children only if `items` changed, so that a tap never targets a removed element.
export function renderList(container, items, createItemElement) {
  const itemsJson = JSON.stringify(items);
  if (container.dataset.renderedItems === itemsJson) return;
  container.dataset.renderedItems = itemsJson;
  container.replaceChildren(...items.map(createItemElement));
}

export const getRigName = () => new URLSearchParams(location.search).get("rig");
export const getRigUrl = (endpoint) => `rigs/${encodeURIComponent(getRigName())}/${endpoint}`;
export const getMode = () =>
  ["zones", "nudge", "points"].find((mode) => location.hash === `#${mode}`) ?? "watch";

// `rig` is the selected rig's latest status, or null. The `listeners` receive it after every poll.
export const statusStore = { rig: null, listeners: [] };

// `message` is for display. `status` is the HTTP status code, or undefined after a network error.
class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function describeNetworkError(error) {
  if (!navigator.onLine) return "This device has no network.";
  if (error.name === "TimeoutError") {
    return "duskfuse does not answer. The network may be down, or too slow.";
  }
  return "Cannot reach duskfuse. It has stopped, or the network to it is down.";
}

// Resolves to `parseResponse(response)`, or throws a RequestError.
// A `timeoutSeconds` of 0 disables the timeout.
export async function sendRequest(url, parseResponse, { timeoutSeconds = 10, ...options } = {}) {
  let response;
  try {
    const signal = timeoutSeconds ? AbortSignal.timeout(1000 * timeoutSeconds) : null;
    response = await fetch(url, { ...options, signal });
    if (response.ok) return await parseResponse(response);
  } catch (error) {
    throw new RequestError(describeNetworkError(error));
  }
  const { status } = response;
  if (status === 401) throw new RequestError("You are logged out, or the token has changed.", 401);
  // duskfuse sends errors as plain text, so any other content type comes from a proxy.
  const isPlainText = response.headers.get("Content-Type")?.startsWith("text/plain");
  const message = isPlainText && (await response.text().catch(() => ""));
  throw new RequestError(message || `A proxy cannot reach duskfuse (${status}).`, status);
}

export function showMessage(element, text, isError = false) {
  element.textContent = text;
  element.classList.toggle("error", isError);
}

// Shows the response or the error in `messageElement`, and resolves to true on success.
export async function postJson(endpoint, body, messageElement, timeoutSeconds = 30) {
  const options = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    timeoutSeconds,
  };
  try {
    const message = await sendRequest(getRigUrl(endpoint), (response) => response.text(), options);
    showMessage(messageElement, message);
    return true;
  } catch (error) {
    showMessage(messageElement, error.message, true);
    return false;
  }
}

// Like `postJson`, with progress messages and no timeout, because a save blocks on a hung disk.
export async function postSaveRequest(endpoint, body, messageElement) {
  showMessage(messageElement, "Saving…");
  const warning = "Still saving. The rig file's disk may have hung, and nothing is saved yet.";
  const timer = setTimeout(() => showMessage(messageElement, warning, true), SLOW_SAVE_WARNING_MS);
  try {
    return await postJson(endpoint, body, messageElement, 0);
  } finally {
    clearTimeout(timer);
  }
}

async function parseFrameResponse(response) {
  if (response.status === 204) return null;
  const responseTime = getMonotonicSeconds();
  const form = await response.formData();
  const files = form.getAll("picture");
  const bitmaps = await Promise.all(files.map((file) => createImageBitmap(file)));
  const metadata = JSON.parse(form.get("facts"));
  const views = files.map((file) => file.name);
  const transferSeconds = getMonotonicSeconds() - responseTime;
  return { ...metadata, bitmaps, views, responseTime, transferSeconds };
}

// Resolves to the latest frame's metadata and a bitmap for each of `views`, or to null if its
// number is still `previousFrameNumber`. During a fault, the only view returned is "fused".
export function fetchFrame(views, widthPx, previousFrameNumber, timeoutSeconds) {
  const query = `views=${views}&width=${widthPx}&after=${previousFrameNumber}`;
  return sendRequest(`${getRigUrl("views")}?${query}`, parseFrameResponse, { timeoutSeconds });
}
