// The top of the page: whether all is well, and what to do if it is not.

import { h } from "./dom.js";
import { ago, alertTitle, date, duration, gib, plural, sentence, sum } from "./format.js";
import { cureView, icon, loaded, prose } from "./parts.js";
import { answerOf, showLaunch } from "./state.js";

const GRAVE = new Set(["launch_failed", "gpu_lost", "low_headroom"]);
const MOST_FAILURES = 5; // the list of models shows the rest
const CURE_MS = 60000; // a cure depends on the next plan

function toneOf(alerts) {
  return alerts.some((alert) => GRAVE.has(alert.kind)) ? "bad" : "warning";
}

function failedModels({ models }) {
  return Object.keys(models).filter((id) => models[id].state === "failed");
}

function overview(status) {
  const serving = Object.keys(status.models).filter((id) => status.models[id].state === "ready");
  const who = serving.length > 2 ? plural(serving.length, "model") : serving.join(" and ") || "No model";
  const [free, total] = ["free", "total"].map((key) => sum(status.gpus.map((gpu) => gpu[key])));
  const memory = total ? ` ${gib(total - free)} of ${gib(total)}\u00a0GiB of GPU memory is in use.` : "";
  return `${who} ${serving.length > 1 ? "are" : "is"} serving.${memory}`;
}

/** `[tone, headline, explanation]`. It never says that all is well on figures that are old or missing. */
export function verdictOf({ link, problem, status }) {
  if (link === "lost") {
    const cause = problem ? `The daemon says: ${sentence(problem)}` : "Is `sidecar serve` running?";
    const age = status ? ` What you see is from ${date(status.time)}.` : "";
    return ["bad", "The daemon does not answer", `${cause} This page keeps trying.${age}`];
  }
  if (!status) return ["waiting", "Connecting to the daemon", ""];
  if (status.stale) {
    const age = status.sample_age == null ? "yet" : `for ${duration(status.sample_age)}`;
    const cause = sentence(status.error ?? "The driver may be stuck; see whether `nvidia-smi` answers");
    return ["warning", "These figures are out of date", `The GPUs have not answered ${age}. ${cause}`];
  }
  if (status.error) return ["bad", "The GPUs cannot be read", `${sentence(status.error)} Try \`sidecar doctor\`.`];
  const failed = failedModels(status);
  const alerts = status.alerts.filter((alert) => alert.kind !== "launch_failed" || !failed.includes(alert.model));
  const counts = [
    failed.length > 0 && `${plural(failed.length, "model")} failed`,
    alerts.length > 0 && plural(alerts.length, failed.length ? "other alert" : "open alert"),
  ].filter(Boolean);
  if (counts.length) return [failed.length ? "bad" : toneOf(alerts), counts.join(", "), overview(status)];
  if (status.sample_age == null) return ["waiting", "Reading the GPUs", ""];
  if (!status.gpus.length) return ["warning", "No GPU can be seen", "Try `sidecar doctor`."];
  return ["good", "All is well", overview(status)];
}

function item({ key, tone, title, about, model, launch }, body) {
  return h(
    `li.alert.${tone}`,
    { key },
    h(
      "div.alert-head",
      h("h3", title),
      h("span.muted", about.filter(Boolean).join(" · ")),
      launch != null && h("button.link", { onClick: () => showLaunch(model, launch) }, "See the launch"),
    ),
    body,
  );
}

function alertView(alert, status) {
  const { key, model } = alert;
  const about = [
    !alert.message.startsWith(model) && model,
    alert.gpu != null && `GPU${alert.gpu}`,
    ago(alert.repeated ?? alert.opened, status.time),
    alert.count > 1 && `${alert.count} times in a row`,
  ];
  const launch = Object.hasOwn(status.models, model) && alert.launch > 0 ? alert.launch : null;
  const head = { key, tone: toneOf([alert]), title: alertTitle(alert), about, model, launch };
  return item(head, [h("p", prose(alert.message)), cureView(alert.cure)]);
}

/** A model whose last launch failed, after the alert about it has closed. */
function failureView(model, status) {
  const { id, time, seen } = status.models[model].launch;
  const about = [ago(seen.ended ?? time, status.time)];
  const answer = answerOf(`launches/${id}`, "", CURE_MS, `failure of ${id}`);
  const body = ({ why: { ending } }) => [h("p", prose(ending.summary)), cureView(ending.cure)];
  const head = { key: `failed ${model}`, tone: "bad", title: `${model} failed`, about, model, launch: id };
  return item(head, loaded(answer, body));
}

function problems(status) {
  const hasAlert = (id) => status.alerts.some((alert) => alert.kind === "launch_failed" && alert.model === id);
  const failed = failedModels(status).filter((id) => !hasAlert(id));
  failed.sort((one, other) => status.models[other].launch.time - status.models[one].launch.time);
  return [
    ...status.alerts.map((alert) => alertView(alert, status)),
    ...failed.slice(0, MOST_FAILURES).map((id) => failureView(id, status)),
  ];
}

export function verdictView(state) {
  const [tone, headline, explanation] = verdictOf(state);
  const items = state.status ? problems(state.status) : [];
  return h(
    "section.card.verdict",
    { key: "verdict", "aria-label": "Verdict" },
    h(
      `div.verdict-head.${tone}`,
      icon(tone === "bad" ? "warning" : tone),
      h("div", h("h2", { "aria-live": "polite" }, headline), h("p.muted", prose(explanation))),
    ),
    items.length > 0 && h("ul.alerts", items),
    state.status?.enabled === false &&
      h("p.notice", prose("The sidecar is off, so launches run as written. `sidecar on` undoes that.")),
  );
}
