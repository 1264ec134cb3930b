// The label page's link to the command: its state, saving and undoing.
import { byId, count } from "./dom.js";
import { pickLabel } from "./picker.js";

/**
 * @typedef {{row: number, path: string, label: string | null, action: string | null, suggested: string | null, new: boolean}} Photo
 * @typedef {{path: string, label?: string | null, action?: string, seen?: string | null}} Change
 * @typedef {{train: string, sort: string, canTrain: boolean, canSort: boolean, lines: string[],
 *   running: string | null, result: string | null, failed: boolean}} Commands
 * @typedef {{instance: string, source: string, file: string, task: string, version: number, total: number,
 *   ready: number, unreadable: number, finished: boolean, failure: string | null, labelled: number,
 *   classes: {name: string, count: number}[], words: boolean, commands: Commands, advice: string,
 *   estimate: {accuracy: number, low: number, high: number, count: number} | null}} State
 */

const TIMEOUT_MS = 600_000, MESSAGE_MS = 2500;

export const state = /** @type {State} */ ({});
/** "state" follows every answer about the state, and "undo" has the paths that were changed back. */
export const events = new EventTarget();
/** @type {Change[][]} */
const steps = [];
let messageTimer = 0;

/** @param {string} text An error stays until the next message. */
export function say(text, isError = false) {
  Object.assign(byId("message"), { textContent: text, hidden: !text, className: isError ? "warning" : "" });
  clearTimeout(messageTimer);
  if (!isError) messageTimer = setTimeout(() => say("", true), MESSAGE_MS);
}

/** @param {string} route @param {object} [body] @returns {Promise<any>} */
export async function request(route, body) {
  const headers = { "Content-Type": "application/json", ...(state.instance && { "Onchip-Instance": state.instance }) };
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`api/${route}`, options).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.status === 409) location.reload();
  if (response?.ok && answer) return answer;
  const lost = `onchip label does not answer. Is it still running?${body ? " This was not saved." : ""}`;
  throw new Error(answer?.error ? `${answer.error.cause} ${answer.error.fix}` : lost);
}

export async function updateState() {
  Object.assign(state, await request("state"));
  /** @type {HTMLButtonElement} */ (byId("undo")).disabled = !steps.length;
  events.dispatchEvent(new Event("state"));
}

/** @param {string} route @param {object} body @param {number} [asked] How many images it is about. */
export async function post(route, body, asked = 0) {
  const { undo, saved } = await request(route, body);
  if (undo.length) steps.push(undo);
  const stale = asked - saved;
  say(stale > 0 ? `${count(stale)} had been changed in another tab, and were left as they are.` : "Saved.", stale > 0);
  updateState().catch(() => {});
}

/** @param {Change[]} labels It resolves once they are on disk. */
export const save = (labels) => post("labels", { labels }, labels.length);

/** @param {Photo[]} photos @param {string} action @param {string | null} [label] */
export const decide = (photos, action, label) => save(photos.map(({ path, label: seen }) => ({ path, action, label, seen })));

export async function undo() {
  const labels = steps.pop();
  if (!labels) return;
  const { saved } = await request("labels", { labels }).catch((error) => {
    steps.push(labels);
    throw error;
  });
  say(saved < labels.length ? "Some had been changed since, and were left as they are." : "Undone.");
  events.dispatchEvent(new CustomEvent("undo", { detail: labels }));
  await updateState();
}

export const classNames = () => state.classes.map(({ name }) => name);

/** @param {string | null} current */
export const pick = (current) => pickLabel({ task: state.task, classes: classNames(), current, allowNew: true });

/** @param {{row: number}} photo */
export const addressOf = ({ row }, side = 320) => `api/image/${state.instance}/${row}?side=${side}`;

/**
 * A function that ignores calls while an earlier one is under way, as of a double click.
 * @template {unknown[]} Arguments
 * @param {(...given: Arguments) => Promise<unknown>} action
 */
export function oneAtATime(action) {
  let isBusy = false;
  return async (/** @type {Arguments} */ ...given) => {
    if (isBusy) return;
    isBusy = true;
    await action(...given).finally(() => (isBusy = false));
  };
}
