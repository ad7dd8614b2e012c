export const getElement = (id) => document.getElementById(id);

/** Strings are inserted as text nodes, never as HTML. Falsy children are skipped. */
export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const createNotice = (text) => createElement("p", { className: "notice" }, text);

export const createDefinitions = (pairs) =>
  pairs.flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);

export function setPressedButton(group, value) {
  for (const button of group.children) button.ariaPressed = String(button.value === value);
}

/** Replace a list of buttons and preserve the keyboard focus. */
export function replaceButtons(parent, children) {
  const focusedIndex = [...parent.children].findIndex((child) =>
    child.contains(document.activeElement),
  );
  parent.replaceChildren(...children);
  const successor = children[focusedIndex];
  (successor?.querySelector("button") ?? successor)?.focus({ preventScroll: true });
}

export const formatRgb = (color) => `rgb(${color.join(" ")})`;

export const formatMm2 = (area) =>
  `${area > 0 && area < 0.01 ? "<0.01" : area.toFixed(2)}\u00a0mm²`;

for (const dialog of document.querySelectorAll("dialog")) {
  for (const button of dialog.querySelectorAll(".close")) button.onclick = () => dialog.close();
}
