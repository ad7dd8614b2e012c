// Keyboard shortcuts, and the dialog that lists them.

import { getElement, createDefinitions } from "./core/dom.js";
import { state, updateState } from "./core/state.js";
import { annotateSelectedTile, stepHistory } from "./corrections/edits.js";
import { selectTool } from "./corrections/tools.js";
import { toggleLayer } from "./panels/layers.js";
import { stepLocation } from "./panels/locations.js";
import { stepSlide } from "./panels/slide-list.js";
import { panes, showWholeSlide } from "./stage/stage.js";

const showHelp = () => getElement("help").showModal();

function handleEscape() {
  if (getElement("cohort").matches(".open")) getElement("close-list").click();
  else if (state.selected) updateState({ selected: null });
  else selectTool("inspect");
}

const ACTIONS = {
  "?": showHelp,
  escape: handleEscape,
  "[": () => stepSlide(-1),
  "]": () => stepSlide(1),
  p: () => stepLocation(-1),
  n: () => stepLocation(1),
  s: () => panes[0]?.map.getContainer().focus(),
  0: showWholeSlide,
  h: toggleLayer,
  b: () => annotateSelectedTile("benign"),
  m: () => annotateSelectedTile("malignant"),
  1: () => selectTool("inspect"),
  2: () => selectTool("benign"),
  3: () => selectTool("malignant"),
  4: () => selectTool("erase"),
};

const HELP = [
  ["S", "put the keyboard on the slide"],
  ["Arrows, + and −", "move and zoom it"],
  ["Enter", "select the tile in the middle; arrows then move the selection"],
  ["B, M", "mark the selected tile benign or malignant"],
  ["N, P", "next and previous place"],
  ["], [", "next and previous slide"],
  ["0", "the whole slide"],
  ["H", "hide or show the layer"],
  ["1, 2, 3, 4", "inspect, brush benign, brush malignant, erase"],
  ["Space or right button", "drag the slide while brushing"],
  ["Ctrl+Z, Ctrl+Shift+Z", "undo and redo"],
  ["Esc", "close the tile, or put the brush away"],
];

addEventListener(
  "keydown",
  (event) => {
    const isTyping = event.target.matches("input:not([type=range], [type=checkbox])");
    if (isTyping || document.querySelector("dialog[open]")) return;
    const key = event.key.toLowerCase();
    const isCommand = (event.ctrlKey && !event.altKey) || event.metaKey; // AltGr types [ and ]
    const action = isCommand
      ? key === "z" && (() => stepHistory(event.shiftKey ? "redo" : "undo"))
      : ACTIONS[key];
    if (!action) return;
    event.preventDefault();
    action();
  },
  { capture: true },
);

getElement("help")
  .querySelector("dl")
  .replaceChildren(...createDefinitions(HELP));
getElement("open-help").onclick = showHelp;
