// Synchronize the URL hash with the state, so that links, reloads and history restore the view.

import { loadCohort, openSlide } from "./loading.js";
import { state, updateState, watchState } from "./state.js";

const WRITE_DELAY_MS = 100; // browsers rate-limit history updates

function parseNumbers(text, count) {
  const values = text ? text.split(",").map(Number) : [];
  return values.length === count && values.every(Number.isFinite) ? values : null;
}

function parseHash() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const [at, tile] = [parseNumbers(fields.get("at"), 3), parseNumbers(fields.get("tile"), 2)];
  const [threshold] = parseNumbers(fields.get("threshold"), 1) ?? [NaN];
  return {
    name: fields.get("slide"),
    view: at?.[2] > 0 ? { x: at[0], y: at[1], magnification: at[2] } : null,
    selected: tile && { x: tile[0], y: tile[1] },
    layer: fields.get("layer") ?? "labels",
    threshold: threshold >= 0 && threshold <= 1 ? threshold : null,
    showsBaseMap: fields.has("before"),
  };
}

function formatHash() {
  const { name, view, selected, layer, threshold, showsBaseMap } = state;
  const fields = new URLSearchParams({ slide: name, layer });
  if (view)
    fields.set("at", [Math.round(view.x), Math.round(view.y), +view.magnification.toPrecision(4)]);
  if (selected) fields.set("tile", [selected.x, selected.y]);
  if (threshold !== null) fields.set("threshold", threshold);
  if (showsBaseMap) fields.set("before", "1");
  return `#${fields}`.replaceAll("%2C", ",");
}

let timer = null;

function writeHash() {
  clearTimeout(timer);
  if (state.name !== null) history.replaceState(null, "", formatHash());
}

/** Call `navigate` and add a history entry for the resulting state. */
export function pushHistoryEntry(navigate) {
  writeHash();
  navigate();
  history.pushState(null, "", formatHash());
}

export function goToSlide(name) {
  if (name !== state.name) pushHistoryEntry(() => openSlide(name, { view: null, selected: null }));
}

function applyHash() {
  clearTimeout(timer);
  const { name, ...viewState } = parseHash();
  const slides = state.cohort?.slides ?? [];
  const requestedName =
    name ?? (slides.find(({ status }) => status !== "failed") ?? slides[0])?.name;
  if (requestedName === state.name) updateState(viewState);
  else if (requestedName !== undefined) openSlide(requestedName, viewState);
}

export function startNavigation() {
  watchState(["name", "view", "selected", "layer", "threshold", "showsBaseMap"], () => {
    clearTimeout(timer);
    timer = setTimeout(writeHash, WRITE_DELAY_MS);
  });
  watchState(["cohort"], ({ name }) => name === null && applyHash());
  addEventListener("popstate", applyHash); // also fired by a pasted URL
  applyHash();
  loadCohort();
}
