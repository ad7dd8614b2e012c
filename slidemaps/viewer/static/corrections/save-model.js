// Save the fine-tuned model, and show its metrics before and after fine-tuning.

import { postJson } from "../core/api.js";
import { getElement, createElement, formatMm2, createNotice } from "../core/dom.js";
import { loadMap } from "../core/loading.js";
import { formatSentence } from "../core/messages.js";
import { state } from "../core/state.js";

const MAX_LISTED_SLIDES = 10;

let snapshot = null; // the slide, version and threshold when the dialog opened

const formatPercent = (fraction) => (fraction === null ? "–" : `${+(100 * fraction).toFixed(1)}%`);

function createTable(title, header, rows) {
  const buildRow = (tag) => (cells) =>
    createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, String(cell))));
  return createElement(
    "table",
    {},
    createElement("caption", {}, title),
    buildRow("th")(header),
    ...rows.map(buildRow("td")),
  );
}

function createAreaTable(areas) {
  const getAreaChange = (slide) => Math.abs(slide.malignant_mm2_after - slide.malignant_mm2_before);
  const mostChanged = areas
    .sort((first, second) => getAreaChange(second) - getAreaChange(first))
    .slice(0, MAX_LISTED_SLIDES);
  const title = `Area called malignant${areas.length > mostChanged.length ? ", where it changes most" : ""}`;
  const rows = mostChanged.map((entry) => [
    entry.slide,
    formatMm2(entry.malignant_mm2_before),
    formatMm2(entry.malignant_mm2_after),
  ]);
  return createTable(title, ["Slide", "Before", "After"], rows);
}

function createAccuracyTable({ right: accuracy, cross_validated_by: unit }) {
  const title = unit
    ? `Marks called rightly, each ${unit} held out in turn${unit === "mark" ? " (marks of one slide are alike, so this flatters)" : ""}`
    : "Marks called rightly (too few to hold any out, so this flatters)";
  const buildRow = ([label, entry]) => [
    `${entry.marks} ${label}`,
    formatPercent(entry.before),
    formatPercent(unit ? entry.held_out : entry.after),
  ];
  return createTable(title, ["Marks", "Before", "After"], Object.entries(accuracy).map(buildRow));
}

function createRetentionTable({ anchors: references }) {
  const buildRow = ([model, { benign, malignant }]) => [
    model,
    formatPercent(benign.kept),
    formatPercent(malignant.kept),
  ];
  return createTable(
    "Training tiles that keep their label",
    ["Model", "Benign", "Malignant"],
    Object.entries(references).map(buildRow),
  );
}

function showSaveResult({ option, report: reportPath, figures: metrics, areas }) {
  const command = `slidemaps run SLIDES -o NEW_FOLDER ${option} --threshold ${snapshot.threshold}`;
  getElement("saved").firstChild.replaceChildren(
    createElement(
      "p",
      {},
      "Saved. Validate it on patients that it was not taught from. To use it:",
    ),
    createElement("pre", {}, command),
    ...[...metrics.warnings, ...metrics.notes].map(createNotice),
    createAreaTable(areas),
    createAccuracyTable(metrics),
    createRetentionTable(metrics),
    createElement(
      "p",
      { className: "note" },
      `The whole report names slides, and is in ${reportPath}`,
    ),
  );
  [getElement("save-form").hidden, getElement("saved").hidden] = [true, false];
}

getElement("open-save").onclick = () => {
  const { freeName, version } = state.map.teaching;
  snapshot = { slide: state.name, taught: version, threshold: state.map.key.threshold };
  getElement("model-name").value = freeName;
  getElement("save-status").replaceChildren();
  [getElement("save-form").hidden, getElement("saved").hidden] = [false, true];
  getElement("save").showModal();
};

getElement("save-form").onsubmit = async (event) => {
  event.preventDefault();
  const button = getElement("save-form").querySelector(".primary");
  button.disabled = true;
  Object.assign(getElement("save-status"), {
    className: "",
    textContent: "Saving, and comparing every slide…",
  });
  try {
    const { slide, taught } = snapshot;
    showSaveResult(
      await postJson("save-model", { slide, taught, name: getElement("model-name").value }),
    );
    if (state.slide) loadMap(); // refreshes the default model name
  } catch (error) {
    Object.assign(getElement("save-status"), {
      className: "notice",
      textContent: formatSentence(error.message),
    });
  }
  button.disabled = false;
  if (!getElement("save").open) getElement("save").showModal();
};
