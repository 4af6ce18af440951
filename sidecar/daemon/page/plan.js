// A plan: its reasons, the sum behind its value, and the command.

import { h } from "./dom.js";
import { NONE, count, shellWord, size } from "./format.js";
import { badge, icon, more, prose, table } from "./parts.js";

const VERDICTS = {
  unchanged: ["good", "Unchanged"],
  corrected: ["busy", "Corrected"],
  will_not_fit: ["bad", "Will not fit"],
  passthrough: ["plain", "Passed through"],
};
const LEVELS = {
  change: ["change", "Change"],
  warning: ["warning", "Warning"],
  advice: ["info", "Advice"],
  info: ["info", "Note"],
};

/** What a launch asked for and what it ran with, as text. */
export function valuesOf(launch) {
  const { requested, is_default: isDefault } = launch?.plan?.utilization ?? {};
  const applied = launch?.seen.utilization ?? launch?.plan?.changes.utilization ?? requested;
  const isChanged = launch?.plan != null && applied != null && applied !== requested;
  return { asked: isDefault ? "not set" : String(requested ?? NONE), applied: String(applied ?? NONE), isChanged };
}

export function findingsView(findings) {
  const item = ({ level, text }) =>
    h(`li.${level}`, icon(LEVELS[level][0]), h("span.unseen", `${LEVELS[level][1]}: `), h("span", prose(text)));
  return h("ul.findings", findings.map(item));
}

function sumView(plan) {
  const figure = ({ bytes, source }) => [size(bytes), bytes > 0 && h("small.muted", ` ${source}`)];
  const rows = plan.gpus.map((gpu) => [
    [`GPU${gpu.index}`, plan.gpus.length > 1 && gpu.index === plan.limiting_gpu && h("small.muted", " tightest")],
    size(gpu.free),
    figure(gpu.overhead),
    figure(gpu.strays),
    ...[gpu.budget, gpu.room, gpu.reserve, gpu.idle].map(size),
  ]);
  const headings = ["Card", "Free", "− CUDA context, NCCL", "− Strays", "− Budget", "= Room", "Reserved", "Idle"];
  return table("The sum for each GPU", headings, rows);
}

function commandView(plan) {
  const original = new Set(plan.original_argv);
  const env = Object.entries(plan.env).map(([name, value]) => [h("mark", `${name}=${shellWord(value)}`), "\n"]);
  const words = plan.argv.map((word) => [original.has(word) ? shellWord(word) : h("mark", shellWord(word)), " "]);
  return h("pre", env, words);
}

export function planView(plan) {
  const { requested, planned } = plan.utilization;
  const before = requested == null || requested === planned ? "" : `${requested} → `;
  const facts = [
    planned != null && `Value ${before}${planned}${plan.changes.cap ? ", asked of the guard" : ""}`,
    plan.kv_tokens > 0 && `about ${count(plan.kv_tokens)} KV tokens`,
    plan.changes.guard !== "off" && `guard ${plan.changes.guard}`,
    `mode ${plan.mode}`,
  ];
  return [
    h("p.plan-facts", badge(...VERDICTS[plan.verdict]), h("span", facts.filter(Boolean).join(" · "))),
    findingsView(plan.findings),
    plan.gpus.length > 0 && more(`sum of ${plan.model}`, "The sum for each GPU", () => sumView(plan)),
    more(`command of ${plan.model}`, "The command, with changes marked", () => commandView(plan)),
  ];
}
