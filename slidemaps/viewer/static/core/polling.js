// Poll the server to detect runs, exports, external annotation edits and a lost connection.

import { ConnectionError, sendRequest, buildApiUrl } from "./api.js";
import {
  CONNECTION_TOPIC,
  loadCohort,
  loadMap,
  loadCorrections,
  openSlide,
  reportError,
} from "./loading.js";
import { showMessage, hideMessage } from "./messages.js";
import { state } from "./state.js";

const POLL_INTERVAL_MS = 2000;

let isPolling = false;
let wasDisconnected = false;
let lastResultVersion = null;

async function syncVersions(versions) {
  const { cohort, name, slide, failure, map, marks, isMapLoading } = state;
  const isReplaced = versions.result !== (slide ? slide.version : lastResultVersion);
  const mustReopen = slide || failure ? isReplaced || wasDisconnected : false;
  [lastResultVersion, wasDisconnected] = [versions.result, false];
  hideMessage(CONNECTION_TOPIC);
  hideMessage("cohort");
  if (versions.cohort !== cohort?.version) loadCohort();
  if (mustReopen) {
    openSlide(name);
    const message = "These results were made again, and the new ones are shown.";
    if (slide && isReplaced && versions.result)
      showMessage("news", message, { isError: false, canClose: true });
  } else if (slide) {
    if (marks && versions.marks !== marks.version) loadCorrections();
    if (map && !isMapLoading && versions.teaching !== map.teaching.version) loadMap();
  }
}

export async function pollVersions() {
  if (isPolling || document.hidden) return;
  isPolling = true;
  const { name, slide } = state;
  try {
    const signal = AbortSignal.timeout(15 * POLL_INTERVAL_MS);
    const versions = await sendRequest(buildApiUrl("versions", { slide: name ?? "" }), { signal });
    if (name === state.name && slide === state.slide) await syncVersions(versions);
  } catch (error) {
    wasDisconnected ||= error instanceof ConnectionError;
    reportError("cohort", error);
  } finally {
    isPolling = false;
  }
}

let isDiagnosing = false;

/** An image's error event has no message, so request `url` again to get one. */
export async function reportTileError(url) {
  if (isDiagnosing) return;
  isDiagnosing = true;
  const { slide } = state;
  try {
    await sendRequest(url);
    showMessage("piece", "Part of the picture did not arrive; reload the page.", {
      canClose: true,
    });
  } catch (error) {
    wasDisconnected ||= error instanceof ConnectionError;
    if (slide !== state.slide) return;
    if (error.isStale) pollVersions();
    reportError("piece", error);
  } finally {
    isDiagnosing = false;
  }
}

export function startPolling() {
  setInterval(pollVersions, POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", pollVersions);
}
