// Navigate through groups of locations: regions, suggestions and gallery tiles.

import { fetchLatest } from "../core/api.js";
import { getElement, createElement, formatMm2, replaceButtons } from "../core/dom.js";
import { reportError } from "../core/loading.js";
import { pushHistoryEntry } from "../core/navigation.js";
import { state, updateState, watchState } from "../core/state.js";
import { selectPoint } from "../stage/selection.js";
import { fitBox } from "../stage/stage.js";

const [REGIONS, SUGGESTED] = ["Largest regions", "Suggested to mark"];
const MAGNIFICATION = 10;
const CONTEXT_TILES = 2;

let currentIndex = -1; // in the selected group
let suggested = { places: [], key: null };

const listGroups = ({ regions, notable: galleries }) => [
  ...(regions.length
    ? [{ title: REGIONS, meaning: "Regions called malignant, the largest first.", places: regions }]
    : []),
  {
    title: SUGGESTED,
    meaning: "Varied places where a mark would teach the model most.",
    places: suggested.places,
  },
  ...galleries,
];

const getSelectedGroup = () =>
  listGroups(state.map).find(({ title }) => title === getElement("tour").value);

function renderGroupNote() {
  const { meaning: description, places: items } = getSelectedGroup();
  const item = items[currentIndex];
  const detail = item?.reason ?? (item?.areaMm2 && formatMm2(item.areaMm2));
  const progress = item
    ? `${currentIndex + 1} of ${items.length}${detail ? `: ${detail}` : ""}. `
    : "";
  getElement("tour-note").replaceChildren(createElement("b", {}, progress), description);
  getElement("previous-place").disabled = currentIndex <= 0;
}

function goToLocation(index) {
  const { box, areaMm2 } = getSelectedGroup().places[(currentIndex = index)];
  const [x, y, width, height] = box;
  pushHistoryEntry(() => {
    if (areaMm2 !== undefined) {
      fitBox(box, MAGNIFICATION);
      updateState({ selected: null });
    } else {
      const sideTiles = 1 + 2 * CONTEXT_TILES;
      fitBox(
        [
          x - CONTEXT_TILES * width,
          y - CONTEXT_TILES * height,
          sideTiles * width,
          sideTiles * height,
        ],
        2 * MAGNIFICATION,
      );
      selectPoint({ x: x + width / 2, y: y + height / 2 });
    }
  });
  getElement("stage").scrollIntoView({ block: "nearest" });
  renderGroupNote();
}

/** Each annotation changes the suggestions. Visited ones are retained, for stepping back. */
async function refreshSuggestions() {
  const key = JSON.stringify(state.map.key);
  if (key === suggested.key) return;
  const fetched = await fetchLatest("suggestions", state.map.key);
  const visited =
    getElement("tour").value === SUGGESTED ? suggested.places.slice(0, currentIndex + 1) : [];
  const isNew = ({ box }) => !visited.some((item) => String(item.box) === String(box));
  suggested = { places: [...visited, ...fetched.filter(isNew)], key };
}

export async function stepLocation(direction) {
  if (!state.map) return;
  try {
    if (getElement("tour").value === SUGGESTED && direction > 0) await refreshSuggestions();
  } catch (error) {
    return reportError("suggestions", error);
  }
  const { places: items } = getSelectedGroup();
  if (items.length) goToLocation(Math.max(0, currentIndex + direction) % items.length);
  else
    getElement("tour-note").textContent = state.map.teaching.problem
      ? "No place can be suggested."
      : "No place stands out.";
}

function createRegionItem({ areaMm2, meanProbability }, index) {
  const onclick = () => {
    getElement("tour").value = REGIONS;
    goToLocation(index);
  };
  const probability = meanProbability !== null && `mean probability ${meanProbability.toFixed(2)}`;
  const text = [
    createElement("b", {}, formatMm2(areaMm2)),
    createElement("span", { className: "note" }, probability),
  ];
  return createElement("li", {}, createElement("button", { onclick }, ...text));
}

watchState(["slide"], () => {
  [currentIndex, suggested] = [-1, { places: [], key: null }];
  getElement("tour").replaceChildren();
});

watchState(["map"], ({ map }) => {
  replaceButtons(getElement("regions"), map?.regions.map(createRegionItem) ?? []);
  if (!map) return ["regions-note", "tour-note"].forEach((id) => getElement(id).replaceChildren());
  const { regions, regionCount } = map;
  const truncationNote =
    regionCount > regions.length
      ? `The largest ${regions.length} of ${regionCount.toLocaleString("en")}.`
      : "";
  getElement("regions-note").textContent = regionCount ? truncationNote : "None.";
  const selectedTitle = getElement("tour").value;
  getElement("tour").replaceChildren(
    ...listGroups(map).map(({ title }) => new Option(title, title, false, title === selectedTitle)),
  );
  // A new map reorders every group except the visited suggestions.
  if (getElement("tour").value !== SUGGESTED || selectedTitle !== SUGGESTED) currentIndex = -1;
  renderGroupNote();
  // This request also preloads the slide's embeddings, which speeds up the first annotation.
  if (!selectedTitle) refreshSuggestions().catch((error) => reportError("suggestions", error));
});

getElement("tour").onchange = () => {
  currentIndex = -1;
  renderGroupNote();
};
getElement("previous-place").onclick = () => stepLocation(-1);
getElement("next-place").onclick = () => stepLocation(1);
