// The page of `onchip review`, which keeps its choices in the browser until they are saved.
import { byId, count, element, fill, onKeys } from "./dom.js";
import { findingList } from "./lists.js";
import { pickLabel } from "./picker.js";

/** @import { Choice, Findings, ListName, Pictured, Store } from "./lists.js" */
/** @typedef {Record<string, string>} FixesLine */

/** @type {Findings & {storageKey: string, columns: string[], formula: string, earlier: FixesLine[]}} */
const data = JSON.parse(byId("data").textContent ?? "");
const tabs = [...document.querySelectorAll("button")].filter((tab) => tab.dataset.list);
const earlier = new Map(data.earlier.map((fix) => [fix.path, fix]));
const labelsNow = new Map(Object.values(data.images).map((image) => [image.path, image.label]));
/** @type {{choices: Record<string, Choice>, list: ListName}} */
let stored = { choices: {}, list: "suspects" };
/** @type {{list: ListName, before: [Pictured, Choice | null][]}[]} */
const steps = [];
/** @type {ReturnType<typeof findingList>} */
let list;
/** @type {ListName} */
let listName;

/** @param {Pictured} image A choice lapses if the image's label changes. */
const keyOf = (image) => JSON.stringify([image.path, image.label]);

/** @param {(storage: Storage) => unknown} action */
function withStorage(action) {
  try {
    action(localStorage);
  } catch {
    byId("unstored").hidden = false;
  }
}

const load = () => withStorage((storage) => (stored = JSON.parse(storage.getItem(data.storageKey) ?? "null") ?? stored));

/** @param {[Pictured, Choice | null][]} changes */
function write(changes) {
  for (const [image, choice] of changes) {
    if (choice) stored.choices[keyOf(image)] = choice;
    else delete stored.choices[keyOf(image)];
  }
  withStorage((storage) => storage.setItem(data.storageKey, JSON.stringify(stored)));
  showProgress();
}

/** @type {Store} */
const store = {
  choiceOf: (image) => stored.choices[keyOf(image)],
  pick: (current) => pickLabel({ task: data.task, classes: data.classes, current }),
  async choose(changes) {
    steps.push({ list: listName, before: changes.map(([image]) => [image, store.choiceOf(image) ?? null]) });
    write(changes);
    return true;
  },
};

function undo() {
  const step = steps.pop();
  if (!step) return;
  write(step.before);
  if (step.list !== listName) showList(step.list);
  list.reveal(step.before[0][0].path);
}

// The lines of --fixes, and every choice in the browser, also one from an earlier review's page.
function fixes() {
  const lines = new Map(earlier);
  for (const [key, choice] of Object.entries(stored.choices)) {
    const [path, label] = JSON.parse(key), before = earlier.get(path);
    const holds = labelsNow.has(path) ? labelsNow.get(path) === label : !before || before.label === label;
    if (holds && !(before && choice.action === "keep")) lines.set(path, { path, ...choice, was: before?.was ?? label });
  }
  return [...lines.values()];
}

function showProgress() {
  const lines = fixes();
  const total = (/** @type {string} */ action) => count(lines.filter((fix) => fix.action === action).length);
  byId("progress").textContent = `${total("keep")} kept, ${total("relabel")} relabelled, ${total("drop")} dropped`;
}

function save() {
  const formula = new RegExp(`^(?:${data.formula})`);
  const cell = (/** @type {string} */ text) => {
    const safe = formula.test(text) ? `'${text}` : text;
    return /[",;|\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  };
  const rows = [data.columns, ...fixes().map((fix) => data.columns.map((name) => fix[name]))];
  const text = rows.map((row) => row.map(cell).join(",") + "\r\n").join("");
  // Excel reads anything but ASCII as UTF-8 only after a byte order mark.
  const file = new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "fixes.csv" }).click();
}

/** @param {ListName} name */
function showList(name) {
  listName = stored.list = name;
  write([]);
  for (const tab of tabs) tab.ariaPressed = String(tab.dataset.list === name);
  list = findingList(data, name, store, "For the next ones, save your choices and run onchip review again with --fixes fixes.csv.");
  fill(byId("list"), list.node);
  scrollTo(0, 0);
  list.start();
}

/** @type {Record<string, () => void>} */
const pageKeys = { s: save, u: undo };
tabs.forEach((tab, index) => {
  const name = /** @type {ListName} */ (tab.dataset.list);
  tab.append(` (${count(data.totals[name])})`);
  tab.onclick = pageKeys[index + 1] = () => showList(name);
});
onKeys((key) => pageKeys[key] ?? list.actionOf(key));
addEventListener("storage", () => (load(), showProgress(), list.refresh())); // It is open in another tab too.
byId("save").onclick = save;
load();
showList(stored.list);
