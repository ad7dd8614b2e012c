// The scale bar, and the magnification with its buttons.

import { createElement } from "../core/dom.js";
import { onNewPane, showWholeSlide } from "./stage.js";

const MAX_BAR_PX = 110;
const OBJECTIVES = [2, 5, 10, 20, 40];

function addScaleBar(pane) {
  const [bar, magnification] = [
    createElement("span", { className: "bar" }),
    createElement("b", { title: "Magnification" }),
  ];
  pane.addControl("bottomleft", createElement("div", { className: "scale" }, magnification, bar));
  const drawScaleBar = () => {
    const umPerPx = pane.slide.umPerPx * pane.slidePxPerScreenPx;
    const maxLengthUm = MAX_BAR_PX * umPerPx;
    const decade = 10 ** Math.floor(Math.log10(maxLengthUm));
    const lengthUm = [5, 2, 1].map((step) => step * decade).find((value) => value <= maxLengthUm);
    bar.style.width = `${lengthUm / umPerPx}px`;
    bar.textContent = lengthUm >= 1000 ? `${lengthUm / 1000} mm` : `${lengthUm} µm`;
    magnification.textContent = `${+pane.view.magnification.toPrecision(2)}×`;
  };
  pane.map.on("zoom viewreset", drawScaleBar);
  drawScaleBar();
}

function addZoomButtons(pane) {
  const { map } = pane;
  const createButton = (text, name, onclick) =>
    createElement("button", { title: name, ariaLabel: name, onclick }, text);
  const objectives = OBJECTIVES.filter(
    (value) => pane.getZoomFor(value) < map.getMaxZoom() + 0.1,
  ).map((value) =>
    createElement(
      "button",
      { className: "objective", onclick: () => map.setZoom(pane.getZoomFor(value)) },
      `${value}×`,
    ),
  );
  const buttons = [
    createButton("+", "Zoom in", () => map.zoomIn()),
    createButton("−", "Zoom out", () => map.zoomOut()),
    createButton("Fit", "Whole slide", showWholeSlide),
    ...objectives,
  ];
  pane.addControl("topleft", createElement("div", { className: "zoom" }, ...buttons));
}

onNewPane((pane, index) => {
  addScaleBar(pane);
  if (!index) addZoomButtons(pane);
});
