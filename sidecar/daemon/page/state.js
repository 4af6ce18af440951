// What the page remembers between two drawings: the reader's choices, and the answers that open panels show.

import { getJson } from "./api.js";

const RETRY_MS = 3000;

const choices = new Map();
const answers = new Map();
const inUse = new Set();
let redraw;

export function onChange(listener) {
  redraw = listener;
}

export function chosen(name, otherwise) {
  return choices.get(name) ?? otherwise;
}

export function choose(name, value) {
  choices.set(name, value);
  redraw();
}

/** The latest `{ data, error }` of a route. It is asked again when `version` changes, or after `maxAgeMs`. */
export function answerOf(path, version, maxAgeMs = Infinity) {
  if (!answers.has(path)) answers.set(path, { time: -Infinity });
  const answer = answers.get(path);
  inUse.add(path);
  const isOld = performance.now() - answer.time >= (answer.error ? RETRY_MS : maxAgeMs);
  if (!answer.busy && (isOld || answer.version !== version)) refresh(answer, path, version);
  return answer;
}

async function refresh(answer, path, version) {
  Object.assign(answer, { busy: true, version });
  try {
    Object.assign(answer, { data: await getJson(path), error: null });
  } catch (error) {
    answer.error = error.status ? error.message : "the daemon does not answer";
    if (error.status && error.status < 500) answer.data = null;
  }
  Object.assign(answer, { busy: false, time: performance.now() });
  redraw();
}

/** Drops the answers that the last drawing did not use. */
export function dropUnused() {
  for (const path of answers.keys()) {
    if (!inUse.has(path)) answers.delete(path);
  }
  inUse.clear();
}

/** Opens a model at one of its launches, and goes there. */
export function showLaunch(id, launch) {
  choose(`launch of ${id}`, launch);
  choose(`model ${id}`, true);
  const row = [...document.querySelectorAll(".models > li")].find((item) => item.dataset.key === id);
  row?.querySelector("button").focus({ preventScroll: true });
  row?.scrollIntoView();
}
