// Send annotation edits to the server in order, with undo and redo.

import { postJson } from "../core/api.js";
import { getElement } from "../core/dom.js";
import { loadMap, loadCorrections } from "../core/loading.js";
import { showMessage, hideMessage } from "../core/messages.js";
import { state, updateState, watchState } from "../core/state.js";

let queue = Promise.resolve();
let unsavedCount = 0;

// The history is a list of the server's change tokens. It is per tab, and survives a reload.
const getHistoryKey = (slide) => `${location.pathname} ${slide}`;
const loadHistory = (slide) =>
  JSON.parse(sessionStorage.getItem(getHistoryKey(slide))) ?? { undo: [], redo: [] };

function updateHistoryButtons() {
  const history = loadHistory(state.name);
  for (const direction of ["undo", "redo"])
    getElement(direction).disabled = !history[direction].length;
}

/** `edit(slide, history)` resolves to the status text to display. */
function enqueueEdit(edit) {
  const slide = state.name;
  unsavedCount += 1;
  getElement("saving").textContent = "Saving…";
  queue = queue.then(async () => {
    const history = loadHistory(slide);
    let status = "Not saved";
    try {
      status = await edit(slide, history);
      hideMessage("unsaved");
    } catch (error) {
      showMessage("unsaved", `That change to ${slide} was not saved: ${error.message}.`, {
        canClose: true,
      });
    }
    sessionStorage.setItem(getHistoryKey(slide), JSON.stringify(history));
    updateHistoryButtons();
    if (!(unsavedCount -= 1)) getElement("saving").textContent = slide === state.name ? status : "";
    if (!state.slide) return;
    if (state.showsBaseMap) updateState({ showsBaseMap: false });
    else loadMap();
    await loadCorrections();
  });
  return queue;
}

/** `path` is a list of [x, y] points. A label of null erases. */
export const submitStroke = (label, path, radiusPx) =>
  enqueueEdit(async (slide, history) => {
    const { change } = await postJson("mark", { slide, label, path, radius_px: radiusPx });
    if (!change) return label ? "No scored tissue there" : "No mark of the viewer's there";
    history.undo.push(change);
    history.redo = [];
    return "Saved";
  });

/** `direction` is "undo" or "redo". */
export const stepHistory = (direction) =>
  state.slide?.isWritable &&
  enqueueEdit(async (slide, history) => {
    if (!history[direction].length) return `Nothing to ${direction}`;
    const { change } = await postJson("undo", { slide, change: history[direction].pop() });
    if (change) history[direction === "undo" ? "redo" : "undo"].push(change);
    return "Saved";
  });

export function annotateSelectedTile(label) {
  const { tile, slide, selected } = state;
  if (tile?.isScored && slide.isWritable) submitStroke(label, [[selected.x, selected.y]], 0);
}

watchState(["name"], () => {
  updateHistoryButtons();
  getElement("saving").textContent = "";
});

addEventListener("beforeunload", (event) => unsavedCount && event.preventDefault());
