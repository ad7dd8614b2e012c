// A minimap of the tissue with the viewport outlined. A click or a drag pans the main pane.

import { createElement } from "../core/dom.js";
import { state, watchState } from "../core/state.js";
import { Pane } from "./pane.js";
import { onNewPane } from "./stage.js";

const NON_INTERACTIVE_OPTIONS = {
  dragging: false,
  touchZoom: false,
  scrollWheelZoom: false,
  boxZoom: false,
  keyboard: false,
};
let overview = null;

const showLabels = ({ map }) => overview?.showLayer(map?.layers[0], map?.key);

onNewPane((mainPane, index) => {
  if (index) return;
  const [, , width, height] = mainPane.slide.tissueBox;
  const container = createElement("div", { className: "overview", title: "Overview" });
  container.style.setProperty("--width", Math.max(0.3, Math.min(1, width / height)));
  container.style.setProperty("--height", Math.max(0.3, Math.min(1, height / width)));
  mainPane.addControl("bottomright", container);
  const overviewPane = (overview = new Pane(container, mainPane.slide, {
    ...NON_INTERACTIVE_OPTIONS,
    minZoom: -10,
  }));
  const fitTissue = () =>
    overviewPane.map
      .invalidateSize()
      .fitBounds(overviewPane.toBounds(mainPane.slide.tissueBox), { animate: false });
  fitTissue();
  const viewportRectangle = L.rectangle(mainPane.map.getBounds(), {
    className: "in-view",
    interactive: false,
  }).addTo(overviewPane.map);
  mainPane.map
    .on("move resize", () => viewportRectangle.setBounds(mainPane.map.getBounds()))
    .on("resize", fitTissue);
  container.onpointerdown = container.onpointermove = (event) => {
    if (event.type === "pointerdown") container.setPointerCapture(event.pointerId);
    if (!container.hasPointerCapture(event.pointerId)) return; // a drag of the slide may pass over it
    mainPane.map.panTo(overviewPane.map.mouseEventToLatLng(event), { animate: false });
  };
  mainPane.map.on("unload", () => {
    overviewPane.remove();
    overview = null;
  });
  showLabels(state);
});

watchState(["map"], showLabels);
