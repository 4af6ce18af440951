// The top of the page: whether all is well, and what to do if it is not.

import { h } from "./dom.js";
import { ago, alertTitle, date, duration, gib, plural, sentence, sum } from "./format.js";
import { showLaunch } from "./state.js";
import { icon, prose } from "./parts.js";

const GRAVE = new Set(["launch_failed", "gpu_lost", "low_headroom"]);

function toneOf(alerts) {
  return alerts.some((alert) => GRAVE.has(alert.kind)) ? "bad" : "warning";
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
  const { alerts } = status;
  if (alerts.length) return [toneOf(alerts), plural(alerts.length, "open alert"), overview(status)];
  if (status.sample_age == null) return ["waiting", "Reading the GPUs", ""];
  if (!status.gpus.length) return ["warning", "No GPU can be seen", "Try `sidecar doctor`."];
  return ["good", "All is well", overview(status)];
}

function alertView(alert, status) {
  const model = !alert.message.startsWith(alert.model) && alert.model;
  const about = [model, alert.gpu != null && `GPU ${alert.gpu}`, ago(alert.opened, status.time)];
  const canShow = alert.launch != null && Object.hasOwn(status.models, alert.model);
  return h(
    `li.alert.${toneOf([alert])}`,
    { key: alert.key },
    h(
      "div.alert-head",
      h("h3", alertTitle(alert)),
      h("span.muted", about.filter(Boolean).join(" · ")),
      canShow && h("button.link", { onClick: () => showLaunch(alert.model, alert.launch) }, "See the launch"),
    ),
    h("p", prose(alert.message)),
    h("p.cure", h("strong", "What to do"), h("span", prose(alert.cure))),
  );
}

export function verdictView(state) {
  const [tone, headline, explanation] = verdictOf(state);
  const alerts = state.status?.alerts ?? [];
  return h(
    "section.card.verdict",
    { key: "verdict", "aria-label": "Verdict" },
    h(
      `div.verdict-head.${tone}`,
      icon(tone === "bad" ? "warning" : tone),
      h("div", h("h2", { "aria-live": "polite" }, headline), h("p.muted", prose(explanation))),
    ),
    alerts.length > 0 && h("ul.alerts", alerts.map((alert) => alertView(alert, state.status))),
    state.status?.enabled === false &&
      h("p.notice", prose("The sidecar is off, so launches run as written. `sidecar on` undoes that.")),
  );
}
