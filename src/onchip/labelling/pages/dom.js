// What both pages are built with. Users' text becomes only text nodes and property values.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, ...children);
  return node;
}

/** @param {Element} node @param {Child[]} children */
export function fill(node, ...children) {
  node.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {Child} text @param {() => unknown} onclick */
export const button = (text, onclick, className = "") => element("button", { type: "button", className, onclick }, text);

/** @param {string} className @param {Child[]} children */
export const line = (className, ...children) => element("p", { className }, ...children);

/** @param {number} number */
export const count = (number) => number.toLocaleString("en");

/** @param {string | null} label @param {string} task */
export const wording = (label, task) =>
  label === null ? "not labelled" : task === "multi" ? label.replaceAll(";", ", ") || "no label" : label;

/** @param {Record<string, string>} keys What each key does. */
export const keyHelp = (keys) =>
  line("soft keys", ...Object.entries(keys).map(([key, text]) => element("span", {}, element("kbd", {}, key), ` ${text}`)));

/** @param {Element} node Whether half of it, or half the window's height of it, can be seen. */
export function isInView(node) {
  const { top, bottom, height } = node.getBoundingClientRect();
  return Math.min(bottom, innerHeight) - Math.max(top, 0) >= Math.min(height, innerHeight) / 2 && height > 0;
}

/** @param {(key: string) => (() => unknown) | undefined} actionOf */
export function onKeys(actionOf) {
  document.addEventListener("keydown", (event) => {
    const target = /** @type {Element} */ (event.target), key = event.key.toLowerCase();
    const isTyping = target.closest("input, select, dialog") || (key === "enter" && target.closest("button"));
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented || isTyping) return;
    const action = actionOf(key);
    if (!action) return;
    event.preventDefault();
    // A key that is held down must not decide on images that nobody has seen.
    if (!event.repeat || key.startsWith("arrow")) action();
  });
}

/** @param {string} className @param {Child[]} children */
export function showDialog(className, ...children) {
  const dialog = element("dialog", { className }, ...children);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
