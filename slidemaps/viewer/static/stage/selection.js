// Select a tile by a click, or by Enter and the arrows.

import { state, updateState } from "../core/state.js";
import { onNewPane } from "./stage.js";

const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const EDGE_PADDING_PX = 70;

export const selectPoint = ({ x, y }) =>
  updateState({ selected: { x: Math.floor(x), y: Math.floor(y) } });

function moveSelection(pane, [columnStep, rowStep]) {
  const [width, height] = state.slide.tileStepPx;
  selectPoint({
    x: state.selected.x + columnStep * width + 0.5,
    y: state.selected.y + rowStep * height + 0.5,
  });
  const options = { padding: [EDGE_PADDING_PX, EDGE_PADDING_PX], animate: false };
  pane.map.panInside(pane.toMap(state.selected.x, state.selected.y), options);
}

onNewPane((pane) => {
  pane.map.on(
    "click",
    ({ latlng }) => state.tool === "inspect" && selectPoint(pane.toSlide(latlng)),
  );
  const container = pane.map.getContainer();
  container.onkeydown = (event) => {
    if (event.target !== container || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") selectPoint(pane.view);
    else if (state.tile && event.key in STEPS) moveSelection(pane, STEPS[event.key]);
    else return;
    event.preventDefault();
    event.stopPropagation(); // prevents Leaflet from panning
  };
});
