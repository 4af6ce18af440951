// A row per model, which opens to its plan and its launches.

import { h } from "./dom.js";
import { NONE, ago, capitalised, count, plural, sentence } from "./format.js";
import { launchesView } from "./launches.js";
import { answerOf, choose, chosen } from "./state.js";
import { badge, disclosure, icon, loaded, prose } from "./parts.js";
import { planView, valuesOf } from "./plan.js";

const TONES = {
  ready: "good",
  waiting: "busy",
  starting: "busy",
  stopping: "busy",
  orphaned: "warning",
  failed: "bad",
};
const NOT_RUNNING = new Set(["stopped", "failed", "orphaned"]);
const ENGINES = { vllm: "vLLM", sglang: "SGLang", "llama.cpp": "llama.cpp" };
const COLUMNS = ["State", "Asked", "Applied", "KV tokens", "Last launch"];
const NO_MODELS = "No models yet. They come from llama-swap's config, and from launches through `sidecar exec`.";
const SHORT_LIST = 10;
const DRY_RUN_MS = 10000;

function planOf(id, model) {
  if (NOT_RUNNING.has(model.state)) {
    const answer = answerOf(`plan/${encodeURIComponent(id)}`, `${model.state} ${model.launch?.id}`, DRY_RUN_MS);
    return [h("h3", "The plan, if it started now"), loaded(answer, planView)];
  }
  const none =
    model.launch?.wrapped === false
      ? "It was not started through `sidecar exec`, so it runs as written."
      : "This launch has no plan on record.";
  const plan = model.launch?.plan;
  return [h("h3", "The plan that it got"), plan ? planView(plan) : h("p.muted", prose(none))];
}

function modelRow(id, model, now) {
  const { asked, applied } = valuesOf(model.launch);
  const cells = [
    badge(TONES[model.state] ?? "plain", capitalised(model.state)),
    asked,
    applied === asked || asked === NONE ? applied : h("mark", applied),
    count(model.kv_tokens),
    model.launch ? ago(model.launch.time, now) : "never",
  ];
  return [
    h("span.model-name", icon("chevron"), h("strong", id), h("span.muted", ENGINES[model.engine])),
    cells.map((cell, column) => h("span.cell", h("span.cell-label", `${COLUMNS[column]} `), cell)),
  ];
}

function modelItem(id, model, status) {
  const panel = () => h("div.model-panel", h("section.plan", planOf(id, model)), launchesView(id, model, status));
  const kind = model.launch ? "model" : "model.unlaunched";
  return h("li", { key: id }, disclosure(`model ${id}`, kind, modelRow(id, model, status.time), panel));
}

export function modelsView(status) {
  const all = Object.entries(status.models);
  const isKnown = ([id, model]) => model.launch || model.state !== "stopped" || chosen(`model ${id}`, false);
  const short = all.length > SHORT_LIST && all.some(isKnown) ? all.filter(isKnown) : all.slice(0, SHORT_LIST);
  const showsAll = chosen("all models", false);
  const toggle = showsAll ? "Show fewer" : `Show ${plural(all.length - short.length, "more model")}`;
  const onClick = () => choose("all models", !showsAll);
  const isConnected = status.swap === "connected";
  return h(
    "section.card",
    { key: "models", "aria-label": "Models" },
    h("header", h("h2", "Models"), isConnected && h("span.muted", "llama-swap is connected")),
    all.length
      ? [
          h("div.model.headings", { "aria-hidden": true }, ["Model", ...COLUMNS].map((name) => h("span", name))),
          h("ul.models", (showsAll ? all : short).map(([id, model]) => modelItem(id, model, status))),
        ]
      : h("p.empty", prose(NO_MODELS)),
    short.length < all.length &&
      h("footer", h("button.link", { "aria-expanded": showsAll, onClick }, toggle)),
    !isConnected && h("p.notice", prose(`llama-swap: ${sentence(status.swap)}`)),
  );
}
