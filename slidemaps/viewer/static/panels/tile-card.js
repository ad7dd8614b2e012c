// The selected tile's scores.

import { getElement, createDefinitions } from "../core/dom.js";
import { updateState, watchState } from "../core/state.js";

watchState(["tile"], ({ tile, slide }) => {
  getElement("tile").hidden = !tile;
  if (!tile) return;
  const [x, y] = tile.box;
  getElement("tile")
    .querySelector("dl")
    .replaceChildren(...createDefinitions([...tile.words, ["x, y", `${x}, ${y}`]]));
  getElement("mark-tile").hidden = !(tile.isScored && slide.isWritable);
});

getElement("close-tile").onclick = () => updateState({ selected: null });
