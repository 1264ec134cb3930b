// The label page's ways to label: by group, one by one, by confirming a grid, and by browsing.
import { button, count, element, fill, isInView, keyHelp, line, wording } from "./dom.js";
import { enlarge, photoGrid } from "./photos.js";
import { addressOf, classNames, decide, oneAtATime, pick, request, state } from "./server.js";

/** @import { Change, Photo } from "./server.js" */
/**
 * @typedef {object} View
 * @property {HTMLElement} node
 * @property {(undone?: Change[]) => Promise<unknown>} load
 * @property {() => unknown} [onState]
 * @property {(key: string) => (() => unknown) | undefined} [actionOf]
 */

const PAGE = 60, MAX_BUTTONS = 9;
const GRID_KEYS = { "← → ↑ ↓": "move", Space: "leave out", E: "enlarge", U: "undo" };

const nothingLeft = () => line("card", state.finished ? "No photo is waiting for a label." : "Looking at the photos…");

/** @returns {View} */
export function groupsView() {
  const cards = element("div", {}), names = element("datalist", { id: "names" });
  let readyThen = -1, isTouched = false;

  /** @param {{images: Photo[], suggested: string | null, new: boolean}} group */
  function card(group) {
    const grid = photoGrid(group.images), confirm = element("button", { className: "primary" });
    const placeholder = state.task === "multi" ? "What do these show? Join labels with ;" : "What are these?";
    const name = element("input", { className: "grow", placeholder, ariaLabel: placeholder, required: true, autocomplete: "off" });
    name.setAttribute("list", names.id);
    const use = (/** @type {string} */ label) => button(`${wording(label, state.task)}?`, () => {
      name.value = label;
      confirm.focus();
    });
    const controls = element("div", { className: "row" }, name, group.suggested && use(group.suggested), confirm);
    const form = element("form", { className: "card group" }, group.new && line("new", "These resemble no class yet"), grid.node, controls);
    const showCount = () => (confirm.textContent = `Label ${grid.chosen().length}`);
    showCount();
    form.oninput = () => ((isTouched = true), showCount());
    const submit = oneAtATime(async () => {
      await decide(grid.chosen(), "relabel", name.value);
      const next = form.nextElementSibling;
      form.remove();
      isTouched = true;
      if (!next && !cards.children.length) return load();
      next?.querySelector("input")?.focus({ preventScroll: true });
      next?.scrollIntoView({ block: "nearest" });
    });
    form.onsubmit = (event) => (event.preventDefault(), submit());
    return form;
  }

  async function load() {
    [readyThen, isTouched] = [state.ready, false];
    const { groups } = await request("groups");
    if (groups.length) return fill(cards, ...groups.map(card));
    const { images } = state.finished ? { images: [] } : await request("images?count=24");
    fill(cards, nothingLeft(), photoGrid(images, load).node);
  }

  const about = "Name a group, and click away the photos that do not belong. Mixed groups can wait.";
  return {
    node: element("div", {}, line("", about), keyHelp(GRID_KEYS), cards, names, button("Group the rest again", load, "more")),
    load,
    onState() {
      if (names.children.length !== state.classes.length) fill(names, ...classNames().map((name) => new Option(name)));
      const grew = state.ready > 2 * readyThen || (state.finished && state.ready > readyThen);
      const isInUse = isTouched || scrollY > 0 || cards.contains(document.activeElement) || document.querySelector("dialog");
      if (grew && (!readyThen || !isInUse)) load();
    },
  };
}

/** @param {boolean} onlyRandom @returns {View} */
export function singleView(onlyRandom) {
  const card = element("div", { className: "card single" }), image = element("img", {});
  /** @type {Photo | undefined} */
  let photo;
  /** @type {string[]} */
  let names = [];
  let ticked = new Set();
  const several = state.task === "multi";

  /** @param {Change[]} [undone] */
  async function load(undone) {
    const route = undone?.length === 1 ? `images?${new URLSearchParams({ text: undone[0].path })}` : `next?random=${onlyRandom}`;
    /** @type {{images: Photo[]}} */
    const { images } = await request(route);
    const next = images.find(({ path }) => path === undone?.[0].path) ?? images[0];
    if (next) await Object.assign(image, { src: addressOf(next, 1024), alt: next.path }).decode().catch(() => {});
    photo = next;
    // The sample that gives the score must not be swayed by the suggestions.
    if (photo && onlyRandom) photo.suggested = null;
    ticked = new Set(photo?.suggested?.split(";").filter(Boolean));
    draw();
  }

  const act = oneAtATime(async (/** @type {string} */ action, /** @type {string | null} */ label = "") => {
    if (!photo || label === null) return;
    if (!isInView(image)) return image.scrollIntoView({ block: "center" });
    await decide([photo], action, label);
    await load();
  });
  const other = async () => act("relabel", await pick(several ? [...ticked].join(";") : photo?.suggested ?? null));
  const accept = () => act("relabel", several ? [...ticked].join(";") : photo?.suggested ?? null);

  /** @param {string} name */
  function take(name) {
    if (!several) return act("relabel", name);
    if (!ticked.delete(name)) ticked.add(name);
    draw();
  }

  function draw() {
    if (!photo) return fill(card, nothingLeft());
    const shown = photo, suggestion = several ? [...ticked].join(";") : photo.suggested;
    names = classNames().slice(0, MAX_BUTTONS);
    const options = names.map((name, place) => {
      const option = element("button", { ariaPressed: String(several && ticked.has(name)) }, element("kbd", {}, `${place + 1}`), " ", element("bdi", {}, name));
      option.onclick = (event) => event.detail < 2 && take(name);
      return option;
    });
    const main = suggestion !== null && element("button", { className: "primary" }, `${several ? "Save" : "Yes"}: ${wording(suggestion, state.task)}`);
    if (main) main.onclick = (event) => event.detail < 2 && accept();
    image.onclick = () => enlarge(shown, load);
    fill(
      card,
      image,
      line("soft", element("bdi", {}, photo.path), photo.new && element("span", { className: "new" }, " · It resembles no class yet")),
      element("div", { className: "row" }, ...options, button(photo.new ? "New class…" : "Other…", other)),
      element("div", { className: "row" }, main, button("Skip", () => act("skip")), button("Drop", () => act("drop"))),
    );
  }

  /** @type {Record<string, () => unknown>} */
  const keys = { enter: accept, l: other, s: () => act("skip"), d: () => act("drop"), e: () => photo && enlarge(photo, load) };
  const about = onlyRandom
    ? "These photos are drawn at random, so that the score is fair. Skipping hard ones would flatter it."
    : "These are the photos that would teach the model most.";
  const help = keyHelp({ "1–9": "class", Enter: several ? "save" : "accept", L: "other or new", S: "skip", D: "drop", E: "enlarge", U: "undo" });
  return {
    node: element("div", {}, line("", about), help, card),
    load,
    onState: () => (photo ? String(names) !== String(classNames().slice(0, MAX_BUTTONS)) && draw() : state.finished || load()),
    actionOf: (key) => keys[key] ?? (names[Number(key) - 1] === undefined ? undefined : () => take(names[Number(key) - 1])),
  };
}

/** @returns {View} */
export function confirmView() {
  const card = element("div", { className: "card" });
  /** @type {string | null} */
  let wanted = null;
  let confirm = async () => {};

  async function load() {
    /** @type {{labels: string[], label: string, images: Photo[]}} */
    const { labels, label, images } = await request(`confirm?${new URLSearchParams(wanted === null ? {} : { label: wanted })}`);
    confirm = async () => {};
    if (!images.length) return fill(card, line("", state.labelled < state.total ? "There are no suggestions yet. Name a few groups first." : "No photo is waiting for a label."));
    const options = labels.map((text) => new Option(wording(text, state.task), text, false, text === label));
    const select = element("select", { ariaLabel: "Suggested class" }, ...options);
    select.onchange = () => ((wanted = select.value), load());
    const grid = photoGrid(images), main = element("button", { className: "primary" }), hadFocus = card.contains(document.activeElement);
    confirm = oneAtATime(async () => {
      if (!isInView(grid.node)) return grid.node.scrollIntoView({ block: "center" });
      await decide(grid.chosen(), "relabel", label);
      wanted = labels[(labels.indexOf(label) + 1) % labels.length];
      await load();
    });
    main.onclick = (event) => event.detail < 2 && confirm();
    const showCount = () => (main.textContent = `Confirm ${grid.chosen().length} as ${wording(label, state.task)}`);
    card.oninput = showCount;
    showCount();
    fill(card, element("label", {}, "Suggested: ", select), grid.node, main);
    if (hadFocus) select.focus();
  }

  const about = "Click away the photos that are something else, and confirm the rest.";
  return {
    node: element("div", {}, line("", about), keyHelp({ C: "confirm", ...GRID_KEYS }), card),
    load,
    actionOf: (key) => (key === "c" ? confirm : undefined),
  };
}

/** @param {{label?: string, like?: Photo}} start @returns {View} */
export function browseView({ label, like }) {
  const kinds = { all: "All photos", unlabelled: "Not labelled", skipped: "Skipped", dropped: "Dropped" };
  const options = [
    ...Object.entries(kinds).map(([kind, text]) => new Option(text, `shown=${kind}`)),
    ...classNames().map((name) => new Option(name, `${new URLSearchParams({ label: name })}`, false, name === label)),
  ];
  const select = element("select", { ariaLabel: "Which photos", onchange: () => search() }, ...options);
  const placeholder = state.words ? "Describe a photo, or give a file name" : "Find by file name";
  const text = element("input", { type: "search", className: "grow", placeholder, ariaLabel: placeholder });
  const by = element("select", { ariaLabel: "Search by", hidden: !state.words, onchange: () => search() }, new Option("By description", "true"), new Option("By name", "false"));
  const found = line("soft"), results = element("div", {}), pages = element("div", { className: "row" });
  let start = 0, latest = 0;

  /** @param {string} [focused] The path of the photo that is to get the focus. */
  async function show(focused) {
    const query = new URLSearchParams({ text: text.value, words: state.words ? by.value : "false", start: `${start}`, count: `${PAGE}` });
    if (like) query.set("like", `${like.row}`);
    const asked = ++latest;
    /** @type {{images: Photo[], total: number}} */
    const { images, total } = await request(`images?${select.value}&${query}`);
    if (asked !== latest) return;
    const range = total > PAGE ? `${count(start + 1)} to ${count(start + images.length)} of ` : "";
    found.textContent = `${range}${count(total)} photo${total === 1 ? "" : "s"}${like ? `, the most like ${like.path} first` : ""}`;
    fill(results, photoGrid(images, ({ path }) => show(path)).node);
    results.querySelectorAll("button")[images.findIndex(({ path }) => path === focused)]?.focus();
    const turn = (/** @type {number} */ by) => async () => {
      start += by * PAGE;
      await show();
      results.querySelector("button")?.focus();
    };
    fill(pages, start > 0 && button("Previous", turn(-1)), start + PAGE < total && button("Next", turn(1)));
  }

  const search = () => ((start = 0), show());
  const form = element("form", { className: "row" }, select, text, by, element("button", {}, "Find"));
  form.onsubmit = (event) => (event.preventDefault(), (like = undefined), search());
  return {
    node: element("div", { className: "card" }, form, found, results, pages),
    load: () => show(),
    actionOf: (key) => (key === "/" ? () => text.focus() : undefined),
  };
}
