// Messages over the slide. Each topic has at most one, which stays until it is hidden.

import { getElement, createElement } from "./dom.js";

const messagesByTopic = new Map();

export function hideMessage(topic) {
  messagesByTopic.get(topic)?.remove();
  messagesByTopic.delete(topic);
}

export function showMessage(topic, text, { isError = true, canClose = false } = {}) {
  if (messagesByTopic.get(topic)?.firstChild.textContent === text) return;
  hideMessage(topic);
  const closeProperties = {
    className: "icon plain",
    ariaLabel: "Dismiss",
    onclick: () => hideMessage(topic),
  };
  const className = isError ? "error" : "";
  messagesByTopic.set(
    topic,
    createElement(
      "p",
      { className },
      text,
      canClose && createElement("button", closeProperties, "×"),
    ),
  );
  getElement("messages").append(messagesByTopic.get(topic));
}

export function hideMessagesExcept(...topics) {
  for (const topic of [...messagesByTopic.keys()]) if (!topics.includes(topic)) hideMessage(topic);
}

export const formatSentence = (message) =>
  message[0].toUpperCase() + message.slice(1).replace(/\.?$/, ".");
