// The buttons that select a tool, annotate the selected tile, undo and redo.

import { getElement, setPressedButton, formatRgb } from "../core/dom.js";
import { state, updateState, watchState } from "../core/state.js";
import { annotateSelectedTile, stepHistory } from "./edits.js";

export function selectTool(tool) {
  if (tool === "inspect") updateState({ tool });
  else if (state.slide?.isWritable) updateState({ tool, selected: null });
}

watchState(["slide", "tool"], ({ slide, tool }) => {
  if (!slide) return;
  if (!slide.isWritable && tool !== "inspect") return updateState({ tool: "inspect" });
  getElement("brushes").hidden = !slide.isWritable;
  getElement("stage").classList.toggle("brushing", tool !== "inspect");
  setPressedButton(getElement("tools"), tool);
  for (const label of ["benign", "malignant"])
    document.body.style.setProperty(`--mark-${label}`, formatRgb(slide.colours[label]));
});

for (const button of getElement("tools").children) button.onclick = () => selectTool(button.value);
for (const button of getElement("mark-tile").children)
  button.onclick = () => annotateSelectedTile(button.value);
for (const direction of ["undo", "redo"])
  getElement(direction).onclick = () => stepHistory(direction);
