// An open model: the list of its launches, and the chosen one in detail. The first entry is the next launch.

import { h } from "./dom.js";
import { NONE, ago, count, date, duration, plural, size, sum } from "./format.js";
import { badge, cureView, factsView, loaded, more, prose, table } from "./parts.js";
import { findingsView, planView, valuesOf } from "./plan.js";
import { address, answerOf, choose, chosen, focusWhenDrawn, go } from "./state.js";
import { timelineView } from "./timeline.js";

const OUTCOMES = {
  stopped: ["plain", "Stopped"],
  cancelled: ["plain", "Cancelled"],
  failed_start: ["bad", "Failed to start"],
  crashed: ["bad", "Crashed"],
  unseen: ["plain", "Ended unseen"],
};
const PAGE = 8;
const MOST_LAUNCHES = 499; // the daemon gives 500, and one more than is shown tells whether there are others
const RUNNING_MS = 1000;
const DRY_RUN_MS = 10000;

function outcomeOf({ launched, seen }) {
  if (seen.cause === "timeout") return ["warning", "Timed out"];
  if (seen.outcome) return OUTCOMES[seen.outcome];
  if (seen.leader_gone != null && !seen.asleep) return ["plain", "Ended"];
  if (seen.ready_after != null) return ["good", seen.asleep ? "Asleep" : "Running"];
  return ["busy", launched == null ? "Waiting" : "Starting"];
}

function title(text, ...about) {
  return h("h3.detail-title", { tabindex: -1 }, text, h("span.muted", about));
}

function facts({ seen }) {
  return factsView([
    ["Ready after", seen.ready_after > 0 && duration(seen.ready_after)],
    ["Weights per rank", seen.weights != null && size(seen.weights)],
    ["KV tokens", seen.kv_tokens != null && count(seen.kv_tokens)],
    [plural(seen.strays.length, "stray"), seen.strays.length > 0 && size(sum(seen.strays.map((stray) => stray.bytes)))],
  ]);
}

/** The same diagnosis as `sidecar why` gives. */
function endingView(ending, { seen }) {
  if (!ending.cure) return null;
  return h(
    `div.ending.${ending.cause || seen.detail ? "bad" : "plain"}`,
    h("p", prose(ending.summary)),
    cureView(ending.cure),
    seen.detail && h("pre", seen.detail),
  );
}

function comparisonView(model, { launch, time, differences }) {
  const rows = differences.map(({ part, before, after }) => [part, before || "none", after || "none"]);
  return h(
    "section.part",
    { key: "differences" },
    h(
      "h4",
      "Since the last good launch",
      h("button.link", { onClick: () => go(model, launch) }, `launch ${launch}, of ${date(time)}`),
    ),
    rows.length
      ? table("What differs", ["What", "Then", "This launch"], rows, 3)
      : h("p.muted", "Nothing on record differs."),
  );
}

/** Adds the cards as they are now, and renews open alerts, whose stored copies have their first figures. */
function withStatus(detail, { alerts: open, gpus: cards }) {
  const isSame = (one, other) => ["key", "opened", "launch"].every((name) => one[name] === other[name]);
  const alerts = detail.alerts.map((stored) => open.find((live) => isSame(live, stored)) ?? stored);
  return { ...detail, alerts, cards };
}

function launchView(detail) {
  const { launch, why } = detail;
  const { id, plan, seen } = launch;
  return [
    h("div.launch-head", title(`Launch ${id}`, date(launch.time)), facts(launch)),
    endingView(why.ending, launch),
    timelineView(detail),
    why.last_good && comparisonView(launch.model, why.last_good),
    h(
      "section.part.plan",
      { key: "plan" },
      h("h4", launch.wrapped ? `The plan that launch ${id} got` : `Launch ${id} ran as written`),
      plan && launch.wrapped ? planView({ ...plan, findings: why.findings }) : findingsView(why.findings),
    ),
    seen.lines.length > 0 && more(`log of ${id}`, "What the engine logged", () => h("pre", seen.lines.join("\n"))),
  ];
}

/** `view` of the answer. A title is drawn with an error too, so that the focus has somewhere to go. */
function detailView(answer, heading, view) {
  return [answer.error && !answer.data && title(heading), loaded(answer, view)];
}

function chosenView(id, shown, records, version, status) {
  if (shown === "next") {
    const heading = "The plan, if it started now";
    const answer = answerOf(`plan/${encodeURIComponent(id)}`, version, DRY_RUN_MS);
    return detailView(answer, heading, (plan) => h("section.plan", title(heading), planView(plan)));
  }
  const record = records.find((each) => each.id === shown);
  const maxAge = record && !record.seen.outcome ? RUNNING_MS : record === records[0] ? DRY_RUN_MS : Infinity;
  const ofAnother = ({ model }) => [title(`Launch ${shown}`), h("p.muted", `It is a launch of ${model}.`)];
  const view = (detail) =>
    detail.launch.model === id ? launchView(withStatus(detail, status)) : ofAnother(detail.launch);
  return detailView(answerOf(`launches/${shown}`, version, maxAge), `Launch ${shown}`, view);
}

function choice(id, launch, shown, ...label) {
  return h("button.launch", { key: launch, "aria-pressed": launch === shown, onClick: () => go(id, launch) }, label);
}

export function launchesView(id, { launch: latest, state }, status) {
  const version = [latest?.id, state, latest?.seen.outcome, latest?.seen.cause, status.alerts.length].join();
  const limit = chosen(`launches of ${id}`, PAGE);
  const path = `launches?${new URLSearchParams({ model: id, limit: limit + 1 })}`;
  const past = (latest && answerOf(path, version, Infinity, `launches of ${id}`).data?.launches) ?? [];
  const records = latest ? [latest, ...past.filter((record) => record.id !== latest.id)] : [];
  const hasEnded = state === "stopped" && latest?.seen.cause == null;
  const shown = address().launch ?? (latest && !hasEnded ? latest.id : "next");
  const pastChoice = (record) => {
    const { applied } = valuesOf(record);
    const about = h("span.muted", applied !== NONE && `at ${applied} · `, ago(record.time, status.time));
    return choice(id, record.id, shown, h("strong", `#${record.id}`), badge(...outcomeOf(record)), about);
  };
  const hasEarlier = records.length > limit && limit < MOST_LAUNCHES;
  const showEarlier = () => {
    focusWhenDrawn(`.launch:nth-of-type(${limit + 2})`);
    choose(`launches of ${id}`, Math.min(limit * 4, MOST_LAUNCHES));
  };
  return h(
    "div.model-panel",
    h(
      "div.launch-list",
      { role: "group", "aria-label": "Launches" },
      choice(id, "next", shown, h("strong", "Next launch"), h("span.muted", "a dry run")),
      records.slice(0, limit).map(pastChoice),
      hasEarlier && h("button.link", { onClick: showEarlier }, "Show earlier ones"),
    ),
    h("div.launch-detail", chosenView(id, shown, records, version, status)),
  );
}
