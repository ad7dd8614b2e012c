// The numbers of the largest malignant regions, as in the list of regions.

import { getVisibleLayers, state, watchState } from "../core/state.js";
import { onNewPane, panes } from "./stage.js";

const NUMBERED_REGION_COUNT = 10;
const NUMBERED_LAYERS = ["labels", "certainty", "attribution"];

function drawRegionNumbers(pane) {
  const isNumbered = NUMBERED_LAYERS.includes(getVisibleLayers()[0]?.id);
  const regions = isNumbered ? state.map.regions.slice(0, NUMBERED_REGION_COUNT) : [];
  const markers = regions.map(({ point }, index) =>
    L.marker(pane.toMap(...point), {
      // The icon's lower left corner points at the region, so that it hides no small one.
      icon: L.divIcon({
        className: "region-number",
        html: String(index + 1),
        iconSize: [20, 20],
        iconAnchor: [0, 20],
      }),
      interactive: false,
      keyboard: false,
    }),
  );
  pane.regionNumbers?.remove();
  pane.regionNumbers = L.layerGroup(markers).addTo(pane.map);
}

onNewPane(drawRegionNumbers);
watchState(["map", "layer"], () => panes.forEach(drawRegionNumbers));
