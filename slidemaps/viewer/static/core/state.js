// The page's state. Modules modify it with `updateState`, and render it in `watchState` listeners.

export const NO_LAYER = "none";
export const SIDE_BY_SIDE = "both";

export const state = {
  cohort: null, // the list of slides
  name: null, // of the requested slide
  slide: null, // its metadata, once loaded
  failure: null, // the error message, if loading failed
  map: null, // the metrics, legends and key of the displayed map
  marks: null,
  outlines: null,
  tile: null, // the tile at `selected`
  isMapLoading: false,

  view: null, // x and y of the center in level-0 pixels, and the magnification
  selected: null, // x and y
  layer: "labels",
  threshold: null, // null selects the stored threshold
  showsBaseMap: false, // the map before fine-tuning
  showsOutlines: true,
  opacity: 1,
  tool: "inspect",
};

const subscriptions = [];

export function watchState(names, listener) {
  subscriptions.push({ names, listener });
}

export function updateState(changes) {
  const changed = Object.keys(changes).filter((name) => state[name] !== changes[name]);
  Object.assign(state, changes);
  for (const { names, listener } of subscriptions) {
    if (names.some((name) => changed.includes(name))) listener(state);
  }
}

export const getHeatmaps = () => state.map?.layers.filter((layer) => layer.isHeatmap) ?? [];

/** Return up to two layers, one per pane. A missing layer falls back to the labels. */
export function getVisibleLayers() {
  const { map, layer } = state;
  if (!map || layer === NO_LAYER) return [];
  if (layer === SIDE_BY_SIDE && getHeatmaps().length > 1) return getHeatmaps().slice(0, 2);
  return [map.layers.find(({ id }) => id === layer) ?? map.layers[0]];
}
