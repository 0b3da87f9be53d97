// The snapshot button and the strength slider.
import {
  createElement,
  getElement,
  getMonotonicSeconds,
  getRigName,
  getRigUrl,
  postJson,
  sendRequest,
  showMessage,
  statusStore,
} from "./common.js";

// A status may predate the latest strength request, so the slider ignores statuses for this long.
const STATUS_IGNORE_SECONDS = 1.5;

const messageElement = getElement("watch-message");
const strengthSlider = getElement("strength");

getElement("snapshot").onclick = async () => {
  try {
    const url = getRigUrl("snapshot.png");
    const blob = await sendRequest(url, (response) => response.blob(), { timeoutSeconds: 120 });
    const timestamp = new Date().toISOString().replace(/[-:]|\.\d+/g, "");
    const href = URL.createObjectURL(blob);
    createElement("a", { href, download: `${getRigName()}-${timestamp}.png` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    showMessage(messageElement, "");
  } catch (error) {
    showMessage(messageElement, `No snapshot was taken. ${error.message}`, true);
  }
};

// `strength` is undefined while the rig is stopped or unreachable.
function showStrength(strength) {
  const isUnknown = strength === undefined;
  strengthSlider.value = strength ?? 1;
  strengthSlider.disabled = isUnknown;
  getElement("strength-percent").textContent = isUnknown ? "" : `${Math.round(100 * strength)}%`;
}

let isPosting = false;
let lastPostTime = -Infinity;

strengthSlider.oninput = async () => {
  showStrength(strengthSlider.valueAsNumber);
  if (isPosting) return;
  isPosting = true;
  let strength;
  while (strength !== strengthSlider.valueAsNumber) {
    strength = strengthSlider.valueAsNumber;
    await postJson("strength", { strength }, messageElement);
  }
  isPosting = false;
  lastPostTime = getMonotonicSeconds();
};

statusStore.listeners.push((rig) => {
  if (isPosting || getMonotonicSeconds() < lastPostTime + STATUS_IGNORE_SECONDS) return;
  showStrength(rig?.strength);
});
