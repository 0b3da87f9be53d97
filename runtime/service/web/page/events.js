// The history of the selected rig's events, with the snapshots of its alarms.
import {
  CAMERA_LABELS,
  createElement,
  getElement,
  getRigUrl,
  renderList,
  sendRequest,
  statusStore,
} from "./common.js";

const INITIAL_EVENT_LIMIT = 50;
const ALARM_KINDS = ["entered", "count_increased", "hot"];

const zoneSelect = getElement("event-zone");
const olderButton = getElement("older-events");

let eventLimit = INITIAL_EVENT_LIMIT;
// This identifies the query and the rig's newest event at the time of the displayed response.
let displayedKey = null;
let isLoading = false;

function describeAlarm({ kind, zone, count, reason, celsius, class: className }) {
  // Only an alarm that was interrupted has a reason. Its cause may still be there.
  if (reason) return `The ${className ?? "heat"} alarm in ${zone} was stopped`;
  if (kind === "hot") return `${zone} reached ${celsius} °C`;
  if (kind === "cooled") return `${zone} cooled`;
  if (kind === "count_increased") return `Another ${className} in ${zone}, now ${count}`;
  return `${className} ${kind} ${zone}${count > 1 ? ` (${count})` : ""}`;
}

function describeEvent(event) {
  const { kind, zone, camera, state, reason } = event;
  const [component, transition] = kind.split("_");
  if (transition !== "fault" && transition !== "ok") return describeAlarm(event);
  if (zone !== null && !state) return `${zone} is ${reason ? "gone" : "watching again"}`;
  const subject = camera ? `${CAMERA_LABELS[camera]} camera` : (zone ?? `The ${component}`);
  return `${subject} is ${state ?? "ok again"}`;
}

function describeDetails({ kind, reason, max_celsius: maxCelsius, recording, offset_seconds }) {
  const details = [reason];
  if (kind === "cooled" && maxCelsius !== undefined) details.push(`at most ${maxCelsius} °C`);
  if (recording) {
    const fileName = String(recording).split("/").pop();
    details.push(`${fileName} at ${Number(offset_seconds).toFixed(1)} s`);
  }
  return details.filter(Boolean).join(" · ");
}

function createEventItem(event) {
  const timestamp = event.date ? new Date(event.date).toLocaleString() : `${event.time.toFixed(1)} s`;
  const description = describeEvent(event);
  const text = createElement(
    "div",
    {},
    createElement("time", {}, timestamp),
    createElement("b", {}, description),
    createElement("small", {}, describeDetails(event)),
  );
  const className = ALARM_KINDS.includes(event.kind) ? "alarm" : event.state ? "fault" : "";
  const item = createElement("li", { className }, text);
  if (event.snapshot) {
    const url = getRigUrl(`snapshots/${encodeURIComponent(event.snapshot)}`);
    const image = createElement("img", { loading: "lazy", alt: description, src: url });
    item.append(createElement("a", { href: url, target: "_blank" }, image));
  }
  return item;
}

// Existing rows are reused, so that a new event does not download every snapshot again.
let itemsByEventJson = new Map();

function showEvents({ events, total, zones }, configuredZones) {
  const selectedZone = zoneSelect.value;
  const zoneNames = [...new Set(["", ...configuredZones, ...zones])];
  renderList(zoneSelect, zoneNames, (name) => new Option(name || "All zones and faults", name));
  zoneSelect.value = selectedZone;
  getElement("event-panel").hidden = !total && !selectedZone;
  const entries = events.map((event) => {
    const json = JSON.stringify(event);
    const item = itemsByEventJson.get(json) ?? createEventItem(event);
    itemsByEventJson.delete(json);
    return [json, item];
  });
  itemsByEventJson = new Map(entries);
  getElement("event-list").replaceChildren(...entries.map(([, item]) => item));
  olderButton.hidden = total <= events.length;
  olderButton.textContent = `Show older events (${total - events.length})`;
}

async function refreshEvents() {
  const { rig } = statusStore;
  const query = new URLSearchParams({ limit: eventLimit });
  if (zoneSelect.value) query.set("zone", zoneSelect.value);
  const zoneNames = Object.keys(rig?.zones ?? {});
  const key = JSON.stringify([String(query), rig?.events.at(-1)?.id, zoneNames]);
  if (!rig) displayedKey = null; // The server may be restarting.
  if (!rig || isLoading || key === displayedKey) return;
  isLoading = true;
  try {
    const url = `${getRigUrl("events")}?${query}`;
    showEvents(await sendRequest(url, (response) => response.json()), zoneNames);
    displayedKey = key;
  } catch {
    // The status poll reports the error, and then calls this function again.
  } finally {
    isLoading = false;
  }
}

zoneSelect.onchange = () => {
  eventLimit = INITIAL_EVENT_LIMIT;
  refreshEvents();
};
olderButton.onclick = () => {
  eventLimit *= 4;
  refreshEvents();
};
statusStore.listeners.push(refreshEvents);
