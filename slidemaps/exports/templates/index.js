// Sorts and filters the table. The state is stored in the URL fragment, so Back and links restore them.
const table = document.querySelector("table");
const form = document.querySelector("form");
const { find, show, order } = form.elements;
const headings = [...table.tHead.rows[0].cells];
const compareNaturally = new Intl.Collator(undefined, { numeric: true }).compare;

const slides = [...table.tBodies].map((body) => ({
  body,
  text: [...body.querySelectorAll("th, td:not(.number)")].map((cell) => cell.textContent).join(" ").toLowerCase(),
  values: [...body.rows[0].cells].map((cell) => cell.dataset.value ?? cell.textContent),
}));

// `sortKey` is a column index and a direction, such as "3-down".
function sortSlides(sortKey) {
  if (!sortKey) return slides;
  const [column, direction] = sortKey.split("-");
  const compare = "text" in headings[column].dataset ? compareNaturally : (a, b) => a - b;
  const sign = direction === "up" ? 1 : -1;
  return [...slides].sort(({ values: { [column]: a } }, { values: { [column]: b } }) =>
    a === "" || b === "" ? (a === "") - (b === "") : sign * compare(a, b), // blanks come last
  );
}

function matchesFilters({ body, text }) {
  const matchesCategory = show.value === "attention" ? "attention" in body.dataset : [body.dataset.call, ""].includes(show.value);
  return matchesCategory && text.includes(find.value.trim().toLowerCase());
}

function updateTable() {
  const visible = sortSlides(order.value).filter(matchesFilters);
  const rows = document.createDocumentFragment();
  for (const { body } of slides) body.remove();
  for (const { body } of visible) rows.append(body);
  table.append(rows);
  form.querySelector("output").value = `${visible.length} of ${slides.length} slides`;
  headings.forEach((heading, column) => {
    heading.ariaSort = { [`${column}-up`]: "ascending", [`${column}-down`]: "descending" }[order.value] ?? null;
  });
}

function saveState() {
  const parameters = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(parameters)}`);
  updateTable();
}

function restoreState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const control of [find, show, order]) control.value = parameters.get(control.name) ?? "";
  updateTable();
}

headings.forEach((heading, column) => {
  const title = heading.textContent;
  const directions = "text" in heading.dataset ? { up: "A to Z", down: "Z to A" } : { down: "highest first", up: "lowest first" };
  const [first, second] = Object.entries(directions).map(([direction, label]) => {
    order.add(new Option(`${title}: ${label}`, `${column}-${direction}`));
    return `${column}-${direction}`;
  });
  const button = Object.assign(document.createElement("button"), { textContent: title });
  button.addEventListener("click", () => {
    order.value = order.value === first ? second : first;
    saveState();
  });
  heading.replaceChildren(button);
});
form.addEventListener("input", saveState);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", restoreState);
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
form.hidden = false;
restoreState();
