// The page of `onchip label`: its tabs, its classes and its score.
import { button, byId, count, element, fill, line, onKeys } from "./dom.js";
import { findingList } from "./lists.js";
import { pickLabel } from "./picker.js";
import { classNames, events, oneAtATime, pick, post, request, save, say, state, undo, updateState } from "./server.js";
import { browseView, confirmView, groupsView, singleView } from "./views.js";

/** @import { Choice, Findings, ListName, Store } from "./lists.js" */
/** @import { View } from "./views.js" */

const POLL_MS = 1000;

/** @param {ListName} name @returns {View} */
function findingsView(name) {
  const node = element("div", {}, line("card", "Checking the photos…"));
  /** @type {ReturnType<typeof findingList> | undefined} */
  let list;
  /** @type {Findings | null} */
  let data = null;
  /** @type {Store} */
  const store = {
    pick,
    choiceOf: (image) => image.choice,
    async choose(changes) {
      // Taking back a choice here returns to the label that the list showed.
      await save(changes.map(([{ path, label }, choice]) => {
        if (choice && choice.action !== "keep") return { path, ...choice };
        return label === null ? { path, action: choice ? "keep" : "clear" } : { path, action: "relabel", label };
      })).catch((error) => {
        say(error.message, true);
        throw error;
      });
      for (const [image, choice] of changes) image.choice = choice;
      return true;
    },
  };
  return {
    node,
    async load(undone) {
      if (undone && list && data) {
        for (const image of Object.values(data.images)) {
          const change = undone.find(({ path }) => path === image.path);
          const isChoice = change?.action === "drop" || (change?.action === "relabel" && change.label !== image.label);
          if (change) image.choice = isChoice ? /** @type {Choice} */ ({ action: change.action, label: change.label }) : null;
        }
        return list.reveal(undone[0].path);
      }
      data = (await request("findings")).findings;
      if (!data) return fill(node, line("card", "There are too few photos to compare yet."));
      list = findingList(data, name, store, "Open this tab again for the next ones.");
      fill(node, !state.finished && line("soft", `So far among ${count(state.ready)} of the photos.`), list.node);
      list.start();
    },
    actionOf: (key) => list?.actionOf(key),
  };
}

/** @returns {View} */
function trainView() {
  /** @param {"train" | "sort"} name @param {string} title @param {string} about */
  function step(name, title, about) {
    const command = element("code", {}), start = button(title, () => request(`run/${name}`, {}).then(updateState), "primary");
    return { name, command, start, node: element("section", { className: "card" }, line("", about), element("pre", {}, command), start) };
  }
  const steps = [
    step("train", "Train", "Train a model on your labels. Suggestions and skipped photos are not used."),
    step("sort", "Sort copies into folders", "Then let the model sort copies of all the photos. The originals stay where they are."),
  ];
  const result = line(""), log = element("pre", { className: "soft" }), output = element("section", { className: "card" }, result, log);
  async function load() {
    const { commands } = state;
    for (const { name, command, start } of steps) {
      if (command.textContent !== commands[name]) command.textContent = commands[name];
      start.disabled = !!commands.running || !(name === "train" ? commands.canTrain && state.labelled : commands.canSort);
    }
    output.hidden = !commands.running && !commands.result;
    Object.assign(result, { textContent: commands.result ?? "Running…", className: commands.failed ? "warning" : "" });
    Object.assign(log, { textContent: commands.lines.join("\n"), hidden: !commands.running || !commands.lines.length });
  }
  return { node: element("div", {}, ...steps.map(({ node }) => node), output), load, onState: load };
}

/** @type {Record<string, [string, () => View]>} */
const TABS = {
  groups: ["Groups", groupsView],
  single: ["One by one", () => singleView(false)],
  confirm: ["Confirm", confirmView],
  browse: ["Browse", () => browseView({})],
  suspects: ["Wrong labels", () => findingsView("suspects")],
  outliers: ["Outliers", () => findingsView("outliers")],
  duplicates: ["Duplicates", () => findingsView("duplicates")],
  train: ["Train", trainView],
};
const names = Object.keys(TABS), tabs = names.map((name) => button(TABS[name][0], () => show(name)));
/** @type {View | undefined} */
let view;
let shown = "", drawn = "";

/** @param {string} name @param {View} [made] */
function show(name, made) {
  [shown, view] = [name, made ?? TABS[name][1]()];
  history.replaceState(null, "", `#${name}`);
  tabs.forEach((tab, place) => (tab.ariaPressed = String(names[place] === name)));
  fill(byId("view"), view.node);
  byId("view").focus({ preventScroll: true });
  scrollTo(0, 0);
  tabs[names.indexOf(name)].scrollIntoView({ block: "nearest", inline: "nearest" });
  return view.load().then(() => view?.onState?.());
}

/** @param {string} name */
async function rename(name) {
  const classes = classNames().filter((other) => other !== name);
  const to = await pickLabel({ task: "single", classes, allowNew: true, title: `Rename ${name}, or merge it into another class` });
  if (to === null) return;
  await post("classes", { name, to });
  await view?.load();
}

function drawSide() {
  const { estimate, total, ready, labelled, unreadable } = state, percent = (/** @type {number} */ share) => `${Math.round(100 * share)}%`;
  document.title = `${state.source} · onchip label`;
  byId("title").textContent = state.source;
  const facts = [`${count(labelled)} of ${count(total)} photos labelled`, `saved in ${state.file}`];
  if (!state.finished) facts.push(`${count(ready)} looked at so far`);
  if (unreadable) facts.push(`${count(unreadable)} cannot be read, and are named in the terminal`);
  if (estimate) facts.splice(1, 0, `about ${percent(estimate.accuracy)} suggested rightly`);
  byId("summary").textContent = facts.join(" · ");
  // Drawing the same again would take the focus from a button.
  if (drawn === (drawn = JSON.stringify([state.classes, estimate, state.advice, state.failure]))) return;
  fill(
    byId("score"),
    element("h2", {}, "How good is it?"),
    estimate && line("", element("b", {}, percent(estimate.accuracy)), " of suggestions are right"),
    estimate && line("soft", `Likely ${percent(estimate.low)} to ${percent(estimate.high)}, from ${count(estimate.count)} random photos.`),
    line(state.failure ? "warning" : "", state.failure ?? state.advice),
    labelled > 0 && labelled < total && button("Label random photos", () => show("single", singleView(true))),
  );
  fill(byId("classes"), ...state.classes.map(({ name, count: photos }) => element(
    "li",
    {},
    button(element("bdi", {}, name), () => show("browse", browseView({ label: name })), "name"),
    element("span", { className: "soft" }, count(photos)),
    Object.assign(button("Rename", () => rename(name), "soft"), { ariaLabel: `Rename or merge ${name}` }),
    !photos && Object.assign(button("×", () => post("classes", { name }), "soft"), { ariaLabel: `Remove ${name}` }),
  )));
}

async function poll() {
  let wasLost = false;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (document.hidden) continue;
    const error = await updateState().catch((/** @type {Error} */ failure) => failure);
    if (error || wasLost) say(error ? error.message : "", true);
    wasLost = !!error;
  }
}

const detailOf = (/** @type {Event} */ event) => /** @type {CustomEvent} */ (event).detail;
addEventListener("unhandledrejection", (event) => (event.preventDefault(), say(event.reason.message, true)));
events.addEventListener("state", () => (drawSide(), view?.onState?.()));
events.addEventListener("undo", (event) => view?.load(detailOf(event)));
events.addEventListener("similar", (event) => show("browse", browseView({ like: detailOf(event) })));
const undoOnce = (byId("undo").onclick = oneAtATime(() => undo()));
const turn = (/** @type {number} */ by) => () => show(names[(names.indexOf(shown) + by + names.length) % names.length]);
onKeys((key) => ({ u: undoOnce, "[": turn(-1), "]": turn(1) })[key] ?? view?.actionOf?.(key));
byId("add").onsubmit = async (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (byId("add").querySelector("input"));
  await post("classes", { to: input.value });
  input.value = "";
};
byId("tabs").prepend(...tabs);
updateState().then(() => {
  poll();
  const asked = location.hash.slice(1);
  return show(names.includes(asked) ? asked : state.labelled < state.total ? "groups" : "suspects");
});
