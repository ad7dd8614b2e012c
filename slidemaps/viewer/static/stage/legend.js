// Each pane's legend, placed below the pane so that no control can cover it.

import { createElement, createNotice } from "../core/dom.js";
import { getVisibleLayers, watchState } from "../core/state.js";
import { getStyledShapes } from "./shapes.js";

const createEntry = (...parts) => createElement("span", { className: "key" }, ...parts);

function createLayerEntries({ ramp, keys }) {
  return [
    ramp &&
      createEntry(
        ramp.low,
        createElement("img", { className: "ramp", src: ramp.image, alt: "" }),
        ramp.high,
      ),
    ...keys.map(({ name, swatch }) =>
      createEntry(createElement("img", { src: swatch, alt: "" }), name),
    ),
  ];
}

function createShapeEntries() {
  const styles = new Map(getStyledShapes().map(([, style]) => [style.name, style]));
  return [...styles.values()].map(({ name, color, dashArray, fill }) => {
    const sample = createElement("span", { className: `sample ${fill ? "filled" : ""}` });
    sample.style.color = color;
    sample.style.borderStyle = !dashArray
      ? "solid"
      : dashArray.startsWith("1 ")
        ? "dotted"
        : "dashed";
    return createEntry(sample, name);
  });
}

watchState(["map", "layer", "marks", "outlines", "showsOutlines"], ({ map, slide }) => {
  if (!slide)
    return document.querySelectorAll(".legend").forEach((legend) => legend.replaceChildren());
  document.querySelectorAll(".legend").forEach((legend, index) => {
    const layer = getVisibleLayers()[index];
    const isFromBaseModel = layer && map.key.taught && !layer.followsTeaching;
    const parts = [
      isFromBaseModel &&
        createNotice(
          `${layer.title} is still the base model's. Save and run the taught model to renew it.`,
        ),
      createElement(
        "div",
        { className: "keys" },
        ...(layer ? createLayerEntries(layer) : []),
        ...createShapeEntries(),
      ),
      createElement(
        "p",
        { className: "note" },
        ...(layer
          ? [createElement("b", {}, `${layer.title}. `), layer.caption]
          : ["The slide alone."]),
      ),
    ];
    legend.replaceChildren(...parts.filter(Boolean));
  });
});
