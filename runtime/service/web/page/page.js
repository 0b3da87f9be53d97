// The entry point. The URL stores the rig and the mode, so reloads, bookmarks and Back all work.
import { getMode, queryAll } from "./common.js";
import "./controls.js";
import "./events.js";
import { pollFrames } from "./live_view.js";
import "./points.js";
import { pollStatus } from "./status.js";
import "./zones.js";

function showMode() {
  const mode = getMode();
  for (const section of queryAll("[data-mode]")) {
    section.hidden = !section.dataset.mode.includes(mode);
  }
  for (const link of queryAll("#mode-tabs a")) {
    link.ariaCurrent = link.hash === `#${mode}` ? "page" : null;
  }
}

addEventListener("hashchange", showMode);
showMode();
pollStatus();
pollFrames();
