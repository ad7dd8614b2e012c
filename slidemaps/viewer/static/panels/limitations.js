// The model's error rates and limitations.

import { getElement, createElement } from "../core/dom.js";
import { watchState } from "../core/state.js";

const createList = (lines) =>
  createElement("ul", {}, ...lines.map((line) => createElement("li", {}, line)));

watchState(["map"], ({ map }) => {
  if (!map) return getElement("about").replaceChildren();
  getElement("about").replaceChildren(
    createElement("h2", {}, "How far to trust it"),
    createElement("p", {}, map.trainedOn),
    ...map.errorRates.flatMap(([heading, lines]) => [
      createElement("h3", {}, heading),
      createList(lines),
    ]),
    createElement("p", {}, map.errorCaveat),
    ...(map.limits.length ? [createElement("h3", {}, "Known limits"), createList(map.limits)] : []),
  );
});
