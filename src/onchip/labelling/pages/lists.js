// The lists of suspect labels, outliers and near-duplicates.
import { button, count, element, isInView, keyHelp, line, wording } from "./dom.js";

/**
 * @typedef {{action: "keep" | "relabel" | "drop", label: string}} Choice
 * @typedef {{path: string, split: string, label: string | null, picture: string, choice?: Choice | null}} Pictured
 * @typedef {{row: number, suggested?: string, score?: number, similar?: [string, number[]][]}} Entry
 * @typedef {{rows: number[], size: number}} Copies
 * @typedef {"suspects" | "outliers" | "duplicates"} ListName
 * @typedef {{task: string, classes: string[], images: Record<number, Pictured>, suspects: Entry[],
 *   outliers: Entry[], duplicates: Copies[], totals: Record<ListName, number>}} Findings
 * @typedef {object} Store Where a page keeps the choices.
 * @property {(image: Pictured) => Choice | null | undefined} choiceOf
 * @property {(changes: [Pictured, Choice | null][]) => Promise<boolean>} choose As one step to undo.
 * @property {(current: string | null) => Promise<string | null>} pick Asks for a label.
 * @typedef {{image: Pictured, suggested?: string, node: HTMLElement, buttons: Record<string, HTMLElement>}} Item
 */

const BATCH = 25;
const ABOUT = {
  suspects:
    "A model that never saw these images disagrees with their labels. The likeliest mistakes come " +
    "first. Expect many of the labels to be right: keep an image that is only hard.",
  outliers: "These images are unlike the others. Drop those that do not belong in the data.",
  duplicates: "These images look the same. Those with different labels come first, then those in different splits.",
};

/** @param {Findings} data @param {ListName} name @param {Store} store @param {string} howToGoOn */
export function findingList(data, name, store, howToGoOn) {
  /** @type {Item[]} */
  const items = [];
  /** @type {Item | undefined} */
  let current;
  let drawn = 0, isSaving = false;
  const named = (/** @type {string | null} */ label) => element("b", {}, element("bdi", {}, wording(label, data.task)));

  /** @param {[Pictured, Choice | null][]} changes */
  async function choose(changes) {
    const differing = changes.filter(([image, choice]) => JSON.stringify(store.choiceOf(image) ?? null) !== JSON.stringify(choice));
    if (isSaving) return false;
    isSaving = true;
    const saved = !differing.length || (await store.choose(differing).catch(() => false));
    isSaving = false;
    refresh();
    return saved;
  }

  /** @param {Item} item */
  function offered({ image, suggested }) {
    const choice = store.choiceOf(image);
    return choice?.action === "relabel" ? choice.label : suggested;
  }

  /** @param {Item} item @param {Choice["action"]} action @param {string | null} [label] */
  async function decide(item, action, label) {
    if (action === "relabel" && label === undefined) label = await store.pick(offered(item) === item.suggested ? item.image.label : offered(item) ?? null);
    if (label === null) return false;
    const isSame = action === "relabel" && label === item.image.label;
    return choose([[item.image, isSame ? { action: "keep", label: "" } : { action, label: label ?? "" }]]);
  }

  /** @param {[string, number[]]} set */
  function similarImages([heading, rows]) {
    const byClass = name === "suspects" && data.task === "single";
    const figures = rows.map((row) => {
      const { picture, path, label } = data.images[row];
      const caption = !byClass && element("figcaption", {}, wording(label, data.task));
      return element("figure", {}, element("img", { loading: "lazy", src: picture, title: path, alt: path }), caption);
    });
    const title = byClass ? ["Similar images labelled ", named(heading)] : [heading];
    return element("section", {}, line("soft", ...title), element("div", {}, ...figures));
  }

  /** @param {Entry} entry @param {Pictured[]} [copies] */
  function drawItem({ row, suggested, score, similar }, copies) {
    const image = data.images[row];
    const buttons = {
      keep: button("Keep", () => decide(item, "keep"), "keep"),
      relabel: button("", () => decide(item, "relabel", offered(item)), "relabel"),
      drop: button("Drop", () => decide(item, "drop"), "drop"),
      other: button("Other label…", () => decide(item, "relabel"), "other"),
      clear: button("Clear", () => choose([[image, null]]), "clear"),
    };
    // A copy that has a choice already keeps it.
    const keepOnly = () => choose((copies ?? []).filter((copy) => !store.choiceOf(copy) || (copy === image && store.choiceOf(copy)?.action === "drop"))
      .map((copy) => [copy, { action: copy === image ? "keep" : "drop", label: "" }]));
    const claim = image.label === null ? ["Not labelled"] : ["Labelled ", named(image.label)];
    if (suggested !== undefined) claim.push(", but looks like ", named(suggested));
    const facts = [image.split, score?.toFixed(2).replace(/^/, "score ")].map((fact) => fact && ` · ${fact}`);
    const details = element(
      "div",
      { className: "details" },
      element("div", {}, line("claim", ...claim), line("soft", element("bdi", {}, image.path), ...facts)),
      similar && element("div", { className: "similar" }, ...similar.map(similarImages)),
      element("div", { className: "actions" }, copies && button("Keep only this one", keepOnly, "only"), ...Object.values(buttons)),
    );
    const picture = element("img", { loading: "lazy", src: image.picture, alt: image.path });
    /** @type {Item} */
    const item = { image, suggested, buttons, node: element("article", { className: "card item", tabIndex: -1 }, picture, details) };
    item.node.addEventListener("focusin", () => mark(item));
    items.push(item);
    return item.node;
  }

  /** @param {Copies} copies */
  function drawCopies({ rows, size }) {
    const images = rows.map((row) => data.images[row]);
    const differ = (/** @type {"label" | "split"} */ key) => new Set(images.flatMap((image) => image[key] ?? [])).size > 1;
    const heading = line(
      "",
      size > rows.length ? `${rows.length} of ${count(size)} images` : `${size} images`,
      differ("label") && element("b", { className: "warning" }, " with different labels"),
      differ("split") && " in different splits",
    );
    const members = element("div", { className: "members" }, ...rows.map((row) => drawItem({ row }, images)));
    return element("section", { className: "card copies" }, heading, members);
  }

  function drawMore() {
    const entries = data[name].slice(drawn, (drawn += BATCH));
    body.append(...entries.map((entry) => ("rows" in entry ? drawCopies(entry) : drawItem(entry))));
    more.hidden = drawn >= data[name].length;
    refresh();
  }

  function refresh() {
    for (const item of items) {
      const { buttons, node } = item, choice = store.choiceOf(item.image), label = offered(item);
      node.dataset.action = choice?.action ?? "";
      for (const action of ["keep", "relabel", "drop"]) buttons[action].ariaPressed = String(choice?.action === action);
      buttons.relabel.hidden = label === undefined;
      // It keeps its place, so that no other button moves under a second click.
      buttons.clear.style.visibility = choice ? "" : "hidden";
      const text = `Relabel as ${wording(label ?? "", data.task)}`;
      if (buttons.relabel.textContent !== text) buttons.relabel.textContent = text;
    }
  }

  /** @param {Item} item */
  function mark(item) {
    current?.node.classList.remove("current");
    (current = item).node.classList.add("current");
  }

  /** @param {Item | undefined} item */
  function moveTo(item) {
    if (!item) return;
    mark(item);
    item.node.focus({ preventScroll: true });
    item.node.scrollIntoView({ block: "nearest" });
  }

  /** @param {Item} from @param {number} by */
  function move(from, by) {
    const index = items.indexOf(from) + by;
    if (index >= items.length) drawMore();
    moveTo(items[index]);
  }

  /** @type {Record<string, (item: Item) => unknown>} */
  const keys = {
    k: async (item) => (await decide(item, "keep")) && move(item, 1),
    r: async (item) => (await decide(item, "relabel", offered(item))) && move(item, 1),
    d: async (item) => (await decide(item, "drop")) && move(item, 1),
    l: (item) => decide(item, "relabel"),
    arrowdown: (item) => move(item, 1),
    arrowup: (item) => move(item, -1),
  };

  const [here, total] = [data[name].length, data.totals[name]];
  const rest = total > here ? ` The first ${count(here)} of ${count(total)} are here. ${howToGoOn}` : "";
  const about = element("p", { id: "about" }, total ? ABOUT[name] + rest : "None were found.");
  const help = keyHelp({ K: "keep", R: "relabel as suggested", L: "choose a label", D: "drop", U: "undo", "↑ ↓": "move" });
  const body = element("div", {}), more = button("Show more", drawMore, "more");
  new IntersectionObserver(([end]) => end.isIntersecting && drawMore(), { rootMargin: "600px" }).observe(more);
  return {
    node: element("div", {}, about, total > 0 && help, body, more),
    refresh,
    /** Work goes on at the first image without a choice. Call this once the node is in the page. */
    start() {
      let next;
      do drawMore();
      while (!(next = items.find((item) => !store.choiceOf(item.image))) && drawn < here);
      if (next && next !== items[0]) moveTo(next);
      else if (items.length) mark(items[0]);
    },
    /** @param {string} path */
    reveal(path) {
      refresh();
      moveTo(items.find((item) => item.image.path === path));
    },
    /** @param {string} key A key never decides on an image that is out of view. It marks one that is in view. */
    actionOf: (key) => keys[key] && (() => {
      if (current && isInView(current.node)) keys[key](current);
      else moveTo(items.find((item) => isInView(item.node)) ?? current);
    }),
  };
}
