// Shapes over the slide: corrections, a pathologist's annotations, the ROI and the selected tile.

import { createElement, formatRgb } from "../core/dom.js";
import { state, watchState } from "../core/state.js";
import { onNewPane, panes } from "./stage.js";

const ROI_STYLE = { name: "Scored region", color: "#0b57d0", weight: 2, dashArray: "10 6" };
const SELECTION_STYLE = { color: "#1a73e8", weight: 3, className: "selected" };

export function getCorrectionStyle(label) {
  const { colours: colors } = state.slide;
  const color = formatRgb(colors[label] ?? colors.outlines);
  return {
    name: `Marked ${label ?? "otherwise"}`,
    color,
    weight: 2,
    fill: true,
    fillOpacity: 0.25,
    className: "mark",
  };
}

function getAnnotationStyle(label) {
  const dashArray = label === "malignant" ? null : label === "benign" ? "7 6" : "1 5";
  const color = formatRgb(state.slide.colours.outlines);
  return {
    name: `Outlined ${label ?? "otherwise"}`,
    color,
    weight: 2,
    dashArray,
    className: "outline",
  };
}

/** Return a [shape, style] pair for each visible shape. */
export function getStyledShapes() {
  const { marks, outlines, showsOutlines } = state;
  return [
    ...(outlines?.region ?? []).map((shape) => [shape, ROI_STYLE]),
    ...((showsOutlines && outlines?.shapes) || []).map((shape) => [
      shape,
      getAnnotationStyle(shape.label),
    ]),
    ...(marks?.shapes ?? []).map((shape) => [shape, getCorrectionStyle(shape.label)]),
  ];
}

/** A white halo keeps a line visible on dark tissue. */
function createWithHalo(createShape, style) {
  const common = { fill: false, interactive: false };
  const halo = {
    color: "white",
    weight: style.weight + 2,
    opacity: 0.8,
    dashArray: style.dashArray,
  };
  return [createShape({ ...common, ...halo }), createShape({ ...common, ...style })];
}

function replaceLayerGroup(pane, groupName, layers) {
  pane[groupName]?.remove();
  pane[groupName] = L.layerGroup(layers).addTo(pane.map);
}

function drawShapes(pane) {
  const layers = getStyledShapes().flatMap(([{ name, rings }, style]) => {
    const points = rings.map((ring) => ring.map(([x, y]) => pane.toMap(x, y)));
    const [halo, line] = createWithHalo((options) => L.polygon(points, options), style);
    if (style.className !== "outline") return [halo, line];
    line.options.interactive = true;
    return [halo, line.bindTooltip(createElement("span", {}, name), { sticky: true })];
  });
  replaceLayerGroup(pane, "shapes", layers);
}

function drawSelection(pane) {
  const { tile } = state;
  replaceLayerGroup(
    pane,
    "selection",
    tile
      ? createWithHalo((options) => L.rectangle(pane.toBounds(tile.box), options), SELECTION_STYLE)
      : [],
  );
}

onNewPane(drawShapes);
onNewPane(drawSelection);
watchState(["marks", "outlines", "showsOutlines"], () => panes.forEach(drawShapes));
watchState(["tile"], () => panes.forEach(drawSelection));
