// The threshold slider. It changes the map on screen, and no file.

import { getElement } from "../core/dom.js";
import { state, updateState, watchState } from "../core/state.js";

watchState(["slide", "threshold"], ({ slide, threshold }) => {
  if (!slide) return;
  const activeThreshold = threshold ?? slide.threshold;
  getElement("threshold").value = activeThreshold;
  getElement("threshold-value").value =
    activeThreshold === +activeThreshold.toFixed(2) ? activeThreshold.toFixed(2) : activeThreshold;
  const note = getElement("threshold-note");
  note.hidden = activeThreshold === slide.threshold;
  note.querySelector("span").textContent = slide.threshold;
  note.querySelector("code").textContent = `slidemaps export --threshold ${activeThreshold}`;
});

getElement("threshold").oninput = ({ target: { valueAsNumber: value } }) =>
  updateState({ threshold: value === state.slide.threshold ? null : value });
getElement("reset-threshold").onclick = () => updateState({ threshold: null });
