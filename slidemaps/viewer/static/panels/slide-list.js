// The list of slides, which becomes a drawer in a narrow viewport.

import {
  getElement,
  createElement,
  createNotice,
  setPressedButton,
  replaceButtons,
} from "../core/dom.js";
import { goToSlide } from "../core/navigation.js";
import { state, watchState } from "../core/state.js";

function setDrawerOpen(isOpen) {
  getElement("cohort").classList.toggle("open", isOpen);
  getElement("open-list").ariaExpanded = String(isOpen);
  if (isOpen) getElement("close-list").focus();
}

function createSlideButton({ name, status, call, brief }) {
  const onclick = () => {
    goToSlide(name);
    setDrawerOpen(false);
  };
  const properties = { value: name, onclick, className: `${status} ${call}` };
  return createElement(
    "button",
    properties,
    name,
    createElement("span", { className: "note" }, brief),
  );
}

function applyFilter() {
  const query = getElement("filter").value.toLowerCase();
  for (const button of getElement("slides").children)
    button.hidden = !button.textContent.toLowerCase().includes(query);
}

export function stepSlide(direction) {
  const visibleButtons = [...getElement("slides").children].filter(
    (button) => !button.hidden || button.value === state.name,
  );
  const next =
    visibleButtons[visibleButtons.findIndex((button) => button.value === state.name) + direction];
  if (next) goToSlide(next.value);
}

watchState(["cohort"], ({ cohort }) => {
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  cohort.slides.sort((first, second) => compare(first.name, second.name));
  replaceButtons(getElement("slides"), cohort.slides.map(createSlideButton));
  getElement("cohort-notices").replaceChildren(...cohort.notices.map(createNotice));
  getElement("caveat").textContent = cohort.caveat;
  applyFilter();
});

watchState(["cohort", "name"], ({ name }) => setPressedButton(getElement("slides"), name));

watchState(["name"], () =>
  getElement("slides").querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" }),
);

getElement("filter").oninput = applyFilter;
getElement("open-list").onclick = () => setDrawerOpen(true);
getElement("close-list").onclick = () => setDrawerOpen(false);
getElement("previous-slide").onclick = () => stepSlide(-1);
getElement("next-slide").onclick = () => stepSlide(1);
