// Turn clicks and drags into strokes. Space, another mouse button or two fingers move the slide.

import { getElement } from "../core/dom.js";
import { state, watchState } from "../core/state.js";
import { getCorrectionStyle } from "../stage/shapes.js";
import { onNewPane, panes } from "../stage/stage.js";
import { submitStroke } from "./edits.js";

const MIN_STEP_PX = 3; // ignores pointer jitter during a click
let isSpaceDown = false;

const getBrushRadiusPx = () => getElement("brush-size").valueAsNumber;
const isBrushing = () => state.tool !== "inspect" && !isSpaceDown;

function updateDragging() {
  for (const { map } of panes) map.dragging[isBrushing() ? "disable" : "enable"]();
}

class Stroke {
  constructor(pane, event) {
    this.pane = pane;
    this.label = state.tool === "erase" ? null : state.tool;
    const style = {
      color: getCorrectionStyle(this.label).color,
      weight: 2 * getBrushRadiusPx(),
      opacity: 0.4,
      interactive: false,
    };
    this.trace = L.polyline([], style).addTo(pane.map);
    this.extend(event);
  }

  extend(event) {
    const point = L.point(event.clientX, event.clientY);
    if (this.last?.distanceTo(point) < MIN_STEP_PX) return;
    this.last = point;
    this.trace.addLatLng(this.pane.map.mouseEventToLatLng(event));
  }

  async finish() {
    const path = this.trace
      .getLatLngs()
      .map(this.pane.toSlide)
      .map(({ x, y }) => [x, y]);
    // A click annotates one tile, at any magnification.
    await submitStroke(
      this.label,
      path,
      path.length > 1 ? getBrushRadiusPx() * this.pane.slidePxPerScreenPx : 0,
    );
    this.trace.remove();
  }
}

onNewPane((pane) => {
  const container = pane.map.getContainer();
  const cursor = L.circleMarker([0, 0], { className: "brush", interactive: false });
  let stroke = null;
  const cancelStroke = () => {
    stroke?.trace.remove();
    stroke = null;
  };
  const isOnControl = (event) => event.target.closest(".leaflet-control");
  container.onpointerdown = (event) => {
    if (!event.isPrimary) return cancelStroke(); // a pinch
    if (!isBrushing() || isOnControl(event)) return;
    container.setPointerCapture(event.pointerId);
    if (event.button === 0) stroke = new Stroke(pane, event);
  };
  container.onpointermove = (event) => {
    if (!isBrushing() || isOnControl(event) || !event.isPrimary) return cursor.remove();
    if (event.buttons > 1) pane.map.panBy([-event.movementX, -event.movementY], { animate: false });
    cursor
      .setLatLng(pane.map.mouseEventToLatLng(event))
      .setRadius(getBrushRadiusPx())
      .addTo(pane.map);
    stroke?.extend(event);
  };
  container.onpointerup = () => {
    if (pane.slide === state.slide) stroke?.finish();
    stroke = null;
  };
  container.onpointercancel = cancelStroke;
  container.onpointerleave = () => cursor.remove();
  container.oncontextmenu = () => !isBrushing();
  updateDragging();
});

watchState(["tool"], updateDragging);

for (const type of ["keydown", "keyup", "blur"]) {
  addEventListener(type, (event) => {
    const isForSlide =
      event.key === " " && state.tool !== "inspect" && getElement("stage").matches(":hover");
    if (isForSlide) event.preventDefault();
    if (event.key !== " " && type !== "blur") return;
    isSpaceDown = isForSlide && type === "keydown";
    updateDragging();
  });
}
