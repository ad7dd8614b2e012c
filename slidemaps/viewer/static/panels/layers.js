// Controls for the layer, its opacity and the visibility of annotations.

import { getElement, createElement, setPressedButton, replaceButtons } from "../core/dom.js";
import {
  getHeatmaps,
  getVisibleLayers,
  SIDE_BY_SIDE,
  NO_LAYER,
  state,
  updateState,
  watchState,
} from "../core/state.js";

let lastLayer = "labels";

export function toggleLayer() {
  if (state.layer !== NO_LAYER) lastLayer = state.layer;
  updateState({ layer: state.layer === NO_LAYER ? lastLayer : NO_LAYER });
}

watchState(["map"], ({ map }) => {
  if (!map) return; // retain the buttons, to avoid a layout shift between slides
  const choices = [{ id: NO_LAYER, title: "Slide" }, ...map.layers];
  if (getHeatmaps().length > 1) choices.push({ id: SIDE_BY_SIDE, title: "Side by side" });
  const createButton = ({ id, title }) =>
    createElement("button", { value: id, onclick: () => updateState({ layer: id }) }, title);
  replaceButtons(getElement("layers"), choices.map(createButton));
});

watchState(["map", "layer"], ({ map, layer }) => {
  const visibleLayers = getVisibleLayers();
  setPressedButton(
    getElement("layers"),
    map && visibleLayers.length === 1 ? visibleLayers[0].id : layer,
  );
});

watchState(["outlines"], ({ outlines }) => {
  getElement("outlines-choice").hidden = !outlines?.shapes.length;
  getElement("outlines-choice").title = outlines?.file ?? "";
});

getElement("outlines").onchange = ({ target }) => updateState({ showsOutlines: target.checked });
getElement("opacity").oninput = ({ target }) => updateState({ opacity: target.valueAsNumber });
