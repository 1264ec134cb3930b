// Grids of photos, and the dialog that enlarges one.
import { button, element, line, showDialog, wording } from "./dom.js";
import { addressOf, decide, events, pick, state } from "./server.js";

/** @import { Photo } from "./server.js" */

/** @param {Photo} photo @param {() => unknown} onChange */
export function enlarge(photo, onChange) {
  /** @param {string} action @param {string | null} [label] */
  async function change(action, label) {
    dialog.close();
    await decide([photo], action, label);
    onChange();
  }
  async function relabel() {
    const label = await pick(photo.label ?? photo.suggested);
    if (label !== null) await change("relabel", label);
  }
  function findSimilar() {
    dialog.close();
    events.dispatchEvent(new CustomEvent("similar", { detail: photo }));
  }
  const dialog = showDialog(
    "viewer",
    element("img", { src: addressOf(photo, 1280), alt: photo.path }),
    line("", element("b", {}, element("bdi", {}, caption(photo))), " · ", element("bdi", { className: "soft" }, photo.path)),
    element(
      "div",
      { className: "row" },
      button(photo.label === null ? "Label…" : "Change the label…", relabel, "primary"),
      button("More like this", findSimilar),
      photo.action !== "drop" && button("Drop", () => change("drop")),
      photo.action && button("Take back my choice", () => change("clear")),
      button("Close", () => dialog.close()),
    ),
  );
}

/** @param {Photo} photo */
function caption({ label, action, suggested }) {
  if (action === "drop" || action === "skip") return action === "drop" ? "dropped" : "skipped";
  return label === null && suggested !== null ? `${wording(suggested, state.task)}?` : wording(label, state.task);
}

/**
 * A grid is one stop for Tab, and the arrow keys move in it.
 * @param {Photo[]} photos
 * @param {(photo: Photo) => unknown} [onChange] If it is given, a click enlarges a photo, and each has a
 *   caption. If not, a click leaves a photo out of `chosen`.
 */
export function photoGrid(photos, onChange) {
  const leftOut = new Set();
  const tiles = photos.map((photo, place) => {
    /** @param {boolean} isIn */
    function include(isIn) {
      leftOut[isIn ? "delete" : "add"](photo);
      main.ariaPressed = String(isIn);
      node.dispatchEvent(new Event("input", { bubbles: true }));
    }
    const open = () => enlarge(photo, () => (onChange ? onChange(photo) : include(false)));
    const image = element("img", { loading: "lazy", src: addressOf(photo), alt: photo.path, title: photo.path });
    const main = element("button", { type: "button", tabIndex: place ? -1 : 0, ariaPressed: onChange ? null : "true" }, image);
    main.onclick = (event) => event.detail < 2 && (onChange ? open() : include(leftOut.has(photo)));
    main.onkeydown = (event) => {
      const columns = getComputedStyle(node).gridTemplateColumns.split(" ").length;
      const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
      if (!step && event.key !== "e") return;
      event.preventDefault();
      if (!step) return open();
      const next = tiles[place + step]?.querySelector("button");
      if (next) [main.tabIndex, next.tabIndex] = [-1, 0];
      next?.focus();
    };
    const extra = onChange
      ? line(photo.label === null ? "soft" : "soft given", element("bdi", {}, caption(photo)))
      : element("button", { type: "button", className: "enlarge", tabIndex: -1, ariaLabel: "Enlarge", onclick: open }, "+");
    return element("div", { className: "tile" }, main, extra);
  });
  const node = element("div", { className: "grid" }, ...tiles);
  return { node, chosen: () => photos.filter((photo) => !leftOut.has(photo)) };
}
