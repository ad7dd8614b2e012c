// Each module below subscribes to the state (core/state.js) and renders one part of the page.

import "./stage/stage.js";
import "./stage/scale.js";
import "./stage/overview.js";
import "./stage/shapes.js";
import "./stage/region-numbers.js";
import "./stage/legend.js";
import "./stage/selection.js";
import "./panels/slide-list.js";
import "./panels/heading.js";
import "./panels/layers.js";
import "./panels/threshold.js";
import "./panels/locations.js";
import "./panels/limitations.js";
import "./panels/tile-card.js";
import "./corrections/tools.js";
import "./corrections/brush.js";
import "./corrections/finetuning.js";
import "./corrections/save-model.js";
import "./shortcuts.js";
import { startNavigation } from "./core/navigation.js";
import { startPolling } from "./core/polling.js";

startPolling();
startNavigation();
localStorage.setItem("address", location.pathname); // for old-link.js
