// What the page remembers between two drawings: its address, the reader's choices, and the answers that panels show.

import { getJson } from "./api.js";

const RETRY_MS = 3000;

const choices = new Map();
const answers = new Map();
const inUse = new Set();
let redraw;
let wanted = null; // what is to get the focus once it is drawn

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

/**
 * The latest `{ data, error }` of a route. It is asked again when `version` changes, or after `maxAgeMs`.
 * Paths that share a `name` share an answer, so that the last one stays in view until the next has come.
 */
export function answerOf(path, version, maxAgeMs = Infinity, name = path) {
  if (!answers.has(name)) answers.set(name, { time: -Infinity });
  const answer = answers.get(name);
  inUse.add(name);
  const isOld = performance.now() - answer.time >= (answer.error ? RETRY_MS : maxAgeMs);
  if (!answer.busy && (isOld || answer.version !== path + version)) refresh(answer, path, path + version);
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

/** Drops the answers that the drawing did not use, and moves the focus if that was asked for. */
export function afterDrawing() {
  for (const name of answers.keys()) {
    if (!inUse.has(name)) answers.delete(name);
  }
  inUse.clear();
  const element = wanted && document.querySelector(wanted.selector);
  if (!element) return;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: wanted.block });
  wanted = null;
}

export function focusWhenDrawn(selector, block = "nearest") {
  wanted = { selector, block };
}

/** The open `model`, and its chosen `launch`: a number, "next" or null. A fragment works behind any path prefix. */
export function address() {
  const parts = new URLSearchParams(location.hash.slice(1));
  const launch = parts.get("launch") ?? "";
  const number = /^\d+$/.test(launch) ? Number(launch) : null;
  return { model: parts.get("model"), launch: launch === "next" ? launch : number };
}

/** Without a model, it closes the open one. */
export function go(model, launch) {
  const parts = new URLSearchParams(Object.entries({ model, launch }).filter(([, value]) => value != null));
  const url = new URL(location);
  url.hash = parts.toString();
  if (url.href !== location.href) history.pushState(null, "", url);
  wanted = null;
  redraw();
}

export function showLaunch(model, launch) {
  go(model, launch);
  revealAddress();
}

function revealAddress() {
  const { model, launch } = address();
  wanted = null;
  if (model != null) focusWhenDrawn(launch == null ? ".model[aria-expanded=true]" : ".detail-title", "start");
  redraw?.();
}

addEventListener("popstate", revealAddress);
revealAddress();
