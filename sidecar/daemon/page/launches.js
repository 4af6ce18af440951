// A model's past launches, and the chosen one in detail.

import { h } from "./dom.js";
import { NONE, ago, count, date, duration, plural, size, sum } from "./format.js";
import { answerOf, choose, chosen } from "./state.js";
import { badge, loaded, more } from "./parts.js";
import { findingsView, valuesOf } from "./plan.js";
import { timelineView } from "./timeline.js";

const OUTCOMES = {
  stopped: ["plain", "Stopped"],
  cancelled: ["plain", "Cancelled"],
  failed_start: ["bad", "Failed to start"],
  crashed: ["bad", "Crashed"],
  unseen: ["plain", "Ended unseen"],
};
const CAUSES = {
  refused: "The engine's start check refused it.",
  out_of_memory: "It ran out of GPU memory.",
  kv_too_small: "The KV cache was too small for its context.",
  memory_freed: "A neighbour let go of memory while it was measuring. A retry cures that.",
  unbalanced: "Free memory differed too much between its cards.",
  bad_flag: "The engine did not accept a flag.",
  bad_model: "The model could not be loaded.",
  port_in_use: "Its port was in use.",
  timeout: "It was not ready in time.",
  cuda_error: "CUDA reported an error.",
  unknown: "The cause is not known.",
};
const PAGE = 8;
const MOST_LAUNCHES = 500;
const RUNNING_MS = 1000;

function outcomeOf({ launched, seen }) {
  if (seen.outcome) return OUTCOMES[seen.outcome];
  if (seen.ready_after != null) return ["good", "Running"];
  return ["busy", launched == null ? "Waiting" : "Starting"];
}

function facts({ plan, seen }) {
  const pairs = [
    ["Ready after", seen.ready_after != null && duration(seen.ready_after)],
    ["Weights per rank", seen.weights != null && size(seen.weights)],
    ["KV tokens", seen.kv_tokens != null && count(seen.kv_tokens)],
    [plural(seen.strays.length, "stray"), seen.strays.length > 0 && size(sum(seen.strays.map((stray) => stray.bytes)))],
    ["Guard", plan && plan.changes.guard !== "off" && plan.changes.guard],
  ];
  return h("dl.facts", pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd", value))));
}

function launchView(detail, planIsShown) {
  const { id, time, plan, seen } = detail.launch;
  const offersPlan = !planIsShown && plan?.findings.length > 0;
  return [
    h("div.launch-head", h("h3", `Launch ${id}`, h("span.muted", date(time))), facts(detail.launch)),
    seen.cause && h("div.failure", h("strong", CAUSES[seen.cause]), seen.detail && h("pre", seen.detail)),
    timelineView(detail),
    offersPlan && more(`plan of ${id}`, "The plan that it got", () => findingsView(plan)),
    seen.lines.length > 0 && more(`log of ${id}`, "What the engine logged", () => h("pre", seen.lines.join("\n"))),
  ];
}

function choice(record, isChosen, now) {
  const { applied } = valuesOf(record);
  return h(
    "button.launch",
    { key: record.id, "aria-pressed": isChosen, onClick: () => choose(`launch of ${record.model}`, record.id) },
    h("strong", `#${record.id}`),
    badge(...outcomeOf(record)),
    h("span.muted", applied !== NONE && `at ${applied} · `, ago(record.time, now)),
  );
}

export function launchesView(id, { launch: latest, state }, status) {
  if (!latest) return h("section.launches", h("h3", "Launches"), h("p.muted", "It has not been launched yet."));
  const version = [latest.id, state, latest.seen.outcome, latest.seen.cause, status.alerts.length].join();
  const limit = chosen(`launches of ${id}`, PAGE);
  const past = answerOf(`launches?${new URLSearchParams({ model: id, limit })}`, version).data?.launches ?? [];
  const records = [latest, ...past.filter((record) => record.id !== latest.id)];
  const shown = chosen(`launch of ${id}`, latest.id);
  const isRunning = !records.find((record) => record.id === shown)?.seen.outcome;
  const detail = answerOf(`launches/${shown}`, version, isRunning ? RUNNING_MS : Infinity);
  return h(
    "section.launches",
    h(
      "div.launch-list",
      h("h3", "Launches"),
      records.map((record) => choice(record, record.id === shown, status.time)),
      past.length === limit &&
        limit < MOST_LAUNCHES &&
        h("button.link", { onClick: () => choose(`launches of ${id}`, limit * 4) }, "Show earlier ones"),
    ),
    h("div.launch-detail", loaded(detail, (data) => launchView(data, isRunning && shown === latest.id))),
  );
}
