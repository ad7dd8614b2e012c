// The one or two panes that show the slide, moving together.

import { getElement } from "../core/dom.js";
import { getVisibleLayers, state, updateState, watchState } from "../core/state.js";
import { Pane } from "./pane.js";

const MARGIN_PX = 24;
const sections = [getElement("left"), getElement("right")];
const paneListeners = [];
let isMoving = false;
let reportedView = null;

export const panes = [];

/** Register `listener(pane, index)`, which is called for each new pane. */
export const onNewPane = (listener) => paneListeners.push(listener);

export function fitBox(box, maxMagnification = Infinity) {
  const [pane] = panes;
  const options = {
    animate: false,
    padding: [MARGIN_PX, MARGIN_PX],
    maxZoom: pane.getZoomFor(maxMagnification),
  };
  pane.map.fitBounds(pane.toBounds(box), options);
}

/** Call `move` without triggering pane synchronization or a state update. */
function moveSilently(move) {
  if (isMoving) return;
  isMoving = true;
  move();
  isMoving = false;
}

function syncPanes(source) {
  for (const pane of panes) if (pane !== source) pane.view = source.view;
}

export const showWholeSlide = () => updateState({ view: null });

/** A null `state.view` fits all of the tissue into the viewport. */
function applyView() {
  if (state.view) panes[0].view = state.view;
  else fitBox(state.slide.tissueBox);
  syncPanes(panes[0]);
}

function addPane() {
  const index = panes.length;
  sections[index].hidden = false;
  const pane = new Pane(sections[index].querySelector(".map"), state.slide);
  pane.map.getContainer().ariaLabel =
    "The slide. Arrows move it, and Enter selects the tile in the middle.";
  panes.push(pane);
  moveSilently(applyView);
  pane.map.on("move", () => moveSilently(() => syncPanes(pane)));
  pane.map.on("moveend", () => isMoving || updateState({ view: (reportedView = pane.view) }));
  for (const listener of paneListeners) listener(pane, index);
}

function setPaneCount(count) {
  while (panes.length > count) {
    panes.pop().remove();
    sections[panes.length].hidden = true;
  }
  while (panes.length < count) addPane();
}

watchState(["name", "slide", "failure"], ({ name, slide, failure }) => {
  setPaneCount(0);
  for (const part of document.querySelectorAll(".with-map")) part.hidden = !slide;
  getElement("placeholder").hidden = Boolean(slide);
  getElement("placeholder").textContent = failure ?? `Opening ${name}…`;
  getElement("placeholder").className = failure ? "notice" : "";
  if (slide) setPaneCount(1);
});

watchState(["map", "layer"], ({ map }) => {
  if (!panes.length) return;
  const layers = getVisibleLayers();
  setPaneCount(Math.max(1, layers.length));
  panes.forEach((pane, index) => pane.showLayer(layers[index], map?.key));
});

watchState(["view"], ({ view }) => {
  if (panes.length && !(view && view === reportedView)) moveSilently(applyView);
});

watchState(["opacity"], ({ opacity }) =>
  getElement("stage").style.setProperty("--opacity", opacity),
);

watchState(
  ["isMapLoading"],
  ({ isMapLoading }) => (getElement("stage").ariaBusy = String(isMapLoading)),
);

const resizeObserver = new ResizeObserver(() =>
  moveSilently(() => {
    if (!panes.length) return;
    // The first annotation enlarges the legend, which must not pan the slide under the brush.
    const isPinned =
      state.tool !== "inspect" &&
      panes[0].map.getSize().x === panes[0].map.getContainer().clientWidth;
    for (const pane of panes) pane.map.invalidateSize({ animate: false, pan: !isPinned });
    if (state.view || isPinned) syncPanes(panes[0]);
    else applyView();
  }),
);
for (const section of sections) resizeObserver.observe(section.querySelector(".map"));
