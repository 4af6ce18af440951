// A plan: its figures, its reasons, what would help, the sum behind its value, and the command.

import { h } from "./dom.js";
import { NONE, count, shellWord, size } from "./format.js";
import { badge, copyable, factsView, icon, more, prose, table } from "./parts.js";

const VERDICTS = {
  unchanged: ["good", "Unchanged"],
  corrected: ["busy", "Corrected"],
  will_not_fit: ["bad", "Will not fit"],
  passthrough: ["plain", "Passed through"],
};
const SAID_BY_OPTIONS = new Set(["better_gpus", "free_the_card", "one_card", "raise_it"]);
const LEVELS = {
  change: ["change", "Change"],
  warning: ["warning", "Warning"],
  advice: ["info", "Advice"],
  info: ["info", "Note"],
};

/** What a launch asked for and what it ran with, as text. */
export function valuesOf(launch) {
  const { requested: written, is_default: isDefault } = launch?.plan?.utilization ?? {};
  const requested = (launch?.command_stamp && launch.seen.guard?.report?.value) ?? written;
  const changes = launch?.plan?.changes;
  const isUpToTheGuard = changes?.cap != null || changes?.rescue != null; // only its line in the log shows what it did
  const applied = launch?.seen.utilization ?? changes?.utilization ?? (isUpToTheGuard ? null : requested);
  const wasSet = launch?.plan?.changes.utilization != null || launch?.seen.guard?.capped != null;
  const isChanged = (requested != null || wasSet) && applied != null && applied !== requested;
  return { asked: isDefault ? "not set" : String(requested ?? NONE), applied: String(applied ?? NONE), isChanged };
}

export function findingsView(findings) {
  const item = ({ level, text }) =>
    h(`li.${level}`, icon(LEVELS[level][0]), h("span.unseen", `${LEVELS[level][1]}: `), h("span", prose(text)));
  return h("ul.findings", findings.map(item));
}

/** For an engine with no value, whose cards each get another part of the model. */
function partsView(plan) {
  const rows = plan.gpus
    .filter((gpu) => gpu.parts)
    .map(({ index, free, overhead, parts, reserve, room }) => [
      `GPU${index}`,
      ...[free, overhead.bytes, parts.weights, parts.cache, parts.buffers, reserve, room - reserve].map(size),
    ]);
  const headings = ["Card", "Free", "− CUDA context", "− Weights", "− KV cache", "− Buffers", "− Reserved", "= Room"];
  return table("The sum for each GPU", headings, rows);
}

function sumView(plan) {
  if (plan.gpus.some((gpu) => gpu.parts)) return partsView(plan);
  const figure = ({ bytes, source }) => [size(bytes), bytes > 0 && h("small.muted", ` ${source}`)];
  const rows = plan.gpus.map((gpu) => [
    [`GPU${gpu.index}`, plan.gpus.length > 1 && gpu.index === plan.limiting_gpu && h("small.muted", " tightest")],
    size(gpu.free),
    figure(gpu.overhead),
    figure(gpu.strays),
    [size(gpu.budget), gpu.unspent > 0 && h("small.muted", ` ${size(gpu.unspent)} not taken`)],
    ...[gpu.room, gpu.reserve, gpu.idle].map(size),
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

function optionsView(options) {
  const row = (option) => [
    option.flags.length || Object.keys(option.env).length ? copyable(option.change) : option.change,
    count(option.max_context),
    count(option.kv_tokens),
    option.fits ? "Yes" : "No",
  ];
  return h(
    "div.part",
    h("h4", "What would help", h("span.muted", " Each counts by itself, and none is applied.")),
    table("Options", ["Change", "Longest context", "KV tokens", "Sure to fit"], options.map(row)),
  );
}

function verdictOf({ verdict, changes, findings }) {
  const isRefused = findings.some(({ code, level }) => code === "refused" && level === "warning");
  if (isRefused && verdict !== "will_not_fit" && !changes.rescue) return ["bad", "Too high, and not corrected"];
  return changes.cap ? ["busy", "Left to the guard"] : VERDICTS[verdict];
}

function figuresView(plan) {
  const { requested, planned, is_default: isDefault } = plan.utilization;
  const [low, high] = plan.kv_tokens_range ?? [];
  const { kv_tokens: tokens, full_requests: requests, context } = plan;
  const note = (text) => text && h("small.muted", text);
  const before = requested == null || requested === planned ? "" : `${requested} → `;
  const need = ({ gpu, bytes, source, lower_bound: isBound }) => [
    `Needs on GPU${gpu}`,
    [isBound && "at least ", size(bytes), note(source)],
  ];
  const share = ({ gpu, bytes, beside }) => [`Share of GPU${gpu}`, [size(bytes), note(`beside ${beside.join(", ")}`)]];
  const hasOwnSizes = plan.gpus.some((gpu) => gpu.parts) || planned == null;
  return factsView([
    ["Value", planned != null && [`${before}${planned}`, note(isDefault && "none is written")]],
    ["KV tokens", tokens > 0 && [count(tokens), note(low !== high && `${count(low)} to ${count(high)}`)]],
    [
      "Longest context",
      plan.max_context != null && [plan.max_context ? count(plan.max_context) : "None", note("that is sure to start")],
    ],
    [
      "Full requests",
      requests != null && context > 0 && [String(requests), note(`of ${count(context)} tokens`)],
    ],
    ...(hasOwnSizes ? plan.needs.map(need) : []),
    ...[...plan.shares].sort((one, other) => one.bytes - other.bytes).slice(0, 1).map(share), // the one that binds
  ]);
}

export function planView(plan) {
  const { options, changes } = plan;
  const about = [`mode ${plan.mode}`, changes.guard !== "off" && `guard ${changes.guard}`].filter(Boolean);
  return [
    h("p.plan-facts", badge(...verdictOf(plan)), h("span.muted", about.join(" · "))),
    figuresView(plan),
    findingsView(plan.findings.filter(({ code }) => !(options.length && SAID_BY_OPTIONS.has(code)))),
    options.length > 0 && optionsView(options),
    plan.gpus.some((gpu) => gpu.budget) && more(`sum of ${plan.model}`, "The sum for each GPU", () => sumView(plan)),
    more(`command of ${plan.model}`, "The command, with changes marked", () => commandView(plan)),
  ];
}
