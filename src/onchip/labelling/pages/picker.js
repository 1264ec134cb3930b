// The dialog in which a label is chosen. Nothing is chosen until Enter or a click, and Esc cancels.
import { button, element, fill, showDialog } from "./dom.js";

const MAX_OPTIONS = 200;

/**
 * @param {{task: string, classes: string[], current?: string | null, allowNew?: boolean, title?: string}} asked
 * @returns {Promise<string | null>} The label as a fixes file has it, or null if it was cancelled.
 */
export function pickLabel({ task, classes, current, allowNew, title = "Choose a label" }) {
  const input = element("input", { ariaLabel: title, autocomplete: "off" });
  const options = element("div", { className: "options" });
  const ticked = new Set(classes.filter((name) => `;${current};`.includes(`;${name};`)));
  /** @type {string[]} */
  let shown = [];
  let active = task === "single" ? Math.max(0, classes.indexOf(current ?? "")) : -1;
  /** @type {string | null} */
  let result = null;

  /** @param {string} label */
  function finish(label) {
    result = label;
    dialog.close();
  }

  /** @param {string} name */
  function take(name) {
    if (task === "single") return finish(name);
    if (!ticked.delete(name)) ticked.add(name);
    if (input.value) active = -1;
    input.value = "";
    draw();
    input.focus();
  }

  function draw() {
    const typed = input.value.trim(), lower = typed.toLowerCase();
    const isTyped = (/** @type {string} */ name) => Number(name.toLowerCase() === lower);
    shown = [...new Set([...classes, ...ticked])].filter((name) => name.toLowerCase().includes(lower));
    shown = shown.sort((a, b) => isTyped(b) - isTyped(a)).slice(0, MAX_OPTIONS);
    const known = shown.length;
    if (allowNew && typed && !shown.some(isTyped)) shown.push(typed);
    active = Math.min(active, shown.length - 1);
    fill(options, ...shown.map((name, place) => {
      const box = task === "multi" && element("input", { type: "checkbox", checked: ticked.has(name), tabIndex: -1 });
      const properties = { className: place === active ? "active" : "", role: "option", onclick: () => take(name) };
      return element("div", properties, box, box && " ", place >= known && "New class: ", element("bdi", {}, name));
    }));
    options.children[active]?.scrollIntoView({ block: "nearest" });
  }

  function submit() {
    if (task === "number") return input.value && finish(String(input.valueAsNumber));
    if (task === "single") return shown[active] !== undefined && finish(shown[active]);
    if (input.value.trim() && active >= 0) ticked.add(shown[active]);
    finish([...ticked].join(";"));
  }

  if (task === "number") {
    Object.assign(input, { type: "number", step: "any", value: current ?? "" });
  } else {
    input.placeholder = allowNew ? "Find or add a class" : "Find a class";
    input.oninput = () => ((active = 0), draw());
    input.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      const ticks = task === "multi" && active >= 0 && event.key === (input.value ? "Enter" : " ");
      if (event.isComposing || !(step || ticks)) return;
      event.preventDefault();
      if (!step) return take(shown[active]);
      active = Math.max(0, Math.min(shown.length - 1, active + step));
      draw();
    };
  }
  const form = element(
    "form",
    { onsubmit: (event) => (event.preventDefault(), submit()) },
    element("h2", {}, title),
    input,
    options,
    element("div", { className: "row" }, element("button", { className: "primary" }, "Apply"), button("Cancel", () => dialog.close())),
  );
  const dialog = showDialog("picker", form);
  if (task === "number") input.select();
  else draw();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(result)));
}
