// Load the slide list, a slide, its map and annotations, and the selected tile into the state.

import { fetchLatest, cancelRequests, isCancelled, ConnectionError } from "./api.js";
import { formatSentence, showMessage, hideMessage, hideMessagesExcept } from "./messages.js";
import { state, updateState, watchState } from "./state.js";

export const CONNECTION_TOPIC = "connection";

/** Stale results need no message: polling.js detects them and reopens the slide. */
export function reportError(topic, error) {
  if (isCancelled(error) || error.isStale) return;
  showMessage(
    error instanceof ConnectionError ? CONNECTION_TOPIC : topic,
    formatSentence(error.message),
  );
}

async function loadIntoState(path, fields, name = path) {
  try {
    const response = await fetchLatest(path, fields);
    hideMessage(name);
    updateState({ [name]: response });
    if (response?.problem) showMessage(name, response.problem, { canClose: true });
  } catch (error) {
    reportError(name, error);
  }
}

export const loadCohort = () => loadIntoState("slides", {}, "cohort");

export const loadCorrections = () => loadIntoState("marks", { slide: state.name });

/** Clear the previous slide first, so that its data never appears under the new name. */
export async function openSlide(name, changes = {}) {
  cancelRequests("slide", "map", "marks", "outlines", "tile", "suggestions");
  hideMessagesExcept(CONNECTION_TOPIC, "cohort", "unsaved");
  const emptyState = {
    slide: null,
    failure: null,
    map: null,
    marks: null,
    outlines: null,
    tile: null,
  };
  updateState({ name, ...emptyState, ...changes });
  try {
    updateState({ slide: await fetchLatest("slide", { slide: name }) });
  } catch (error) {
    if (!isCancelled(error)) updateState({ failure: formatSentence(error.message) });
    return;
  }
  await Promise.all([loadCorrections(), loadIntoState("outlines", { slide: name })]);
}

let isMapOutdated = false;

/** Coalesce calls: at most one request is in flight, followed by one for the latest state. */
export async function loadMap() {
  isMapOutdated = true;
  if (state.isMapLoading) return;
  updateState({ isMapLoading: true });
  while (isMapOutdated && state.slide) {
    isMapOutdated = false;
    const { slide, threshold, showsBaseMap } = state;
    const fields = { slide: slide.name, result: slide.version, wants_taught: !showsBaseMap };
    await loadIntoState("map", { ...fields, threshold: threshold ?? slide.threshold });
  }
  updateState({ isMapLoading: false });
}

watchState(["slide", "threshold", "showsBaseMap"], ({ slide }) => slide && loadMap());

watchState(["map", "selected"], ({ map, selected }) => {
  if (map && selected) return loadIntoState("tile", { ...map.key, ...selected });
  cancelRequests("tile");
  updateState({ tile: null });
});
