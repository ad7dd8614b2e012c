// The fine-tuning status, and the toggle between the base and the fine-tuned map.

import {
  getElement,
  createElement,
  formatMm2,
  createNotice,
  setPressedButton,
} from "../core/dom.js";
import { formatSentence } from "../core/messages.js";
import { updateState, watchState } from "../core/state.js";

function describeFinetuning({ slide, map }) {
  const { marks, problem } = map.teaching;
  if (!marks && !slide.isWritable)
    return ["This folder is read-only, so it cannot be marked. View a copy to correct it."];
  if (problem) return ["Marks are saved, but the map cannot follow them."];
  if (!marks)
    return [
      "Where the model is wrong, choose Benign or Malignant under the slide, and click or brush. The whole map follows.",
    ];
  const isComparable = map.key.taught && map.key.threshold === slide.threshold;
  const change = `Called malignant on this slide: ${formatMm2(slide.malignantMm2)} → ${formatMm2(map.malignantMm2)}.`;
  return [
    `Taught from ${marks}, on all slides together.`,
    isComparable && createElement("b", {}, change),
  ];
}

watchState(["map"], (state) => {
  const { map, slide } = state;
  getElement("teaching").replaceChildren(...(map ? describeFinetuning(state).filter(Boolean) : []));
  const { problem, warnings = [], marks } = map?.teaching ?? {};
  getElement("teaching-warnings").replaceChildren(
    ...[...(problem ? [formatSentence(problem)] : []), ...warnings].map(createNotice),
  );
  getElement("teaching-actions").hidden = !marks;
  getElement("open-save").hidden = !slide?.isWritable;
  setPressedButton(getElement("compare"), map?.key.taught ? "after" : "before");
});

for (const button of getElement("compare").children)
  button.onclick = () => updateState({ showsBaseMap: button.value === "before" });
