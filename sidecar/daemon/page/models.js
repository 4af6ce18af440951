// A row per model, which opens to its plan and its launches.

import { h } from "./dom.js";
import { ago, capitalised, count, plural, sentence } from "./format.js";
import { launchesView } from "./launches.js";
import { badge, icon, prose } from "./parts.js";
import { valuesOf } from "./plan.js";
import { address, choose, chosen, go } from "./state.js";

const TONES = {
  ready: "good",
  waiting: "busy",
  starting: "busy",
  stopping: "busy",
  orphaned: "warning",
  failed: "bad",
};
const COLUMNS = ["State", "Asked", "Applied", "KV tokens", "Last launch"];
const NO_MODELS = "No models yet. They come from llama-swap's config, and from launches through `sidecar exec`.";
const SHORT_LIST = 10;

function modelRow(id, model, now) {
  const { asked, applied, isChanged } = valuesOf(model.launch);
  const cells = [
    badge(TONES[model.state] ?? "plain", capitalised(model.state)),
    asked,
    isChanged ? h("mark", applied) : applied,
    count(model.kv_tokens),
    model.launch ? ago(model.launch.time, now) : "never",
  ];
  return [
    h("span.model-name", icon("chevron"), h("strong", id), h("span.muted", model.engine_title)),
    cells.map((cell, column) => h("span.cell", h("span.cell-label", `${COLUMNS[column]} `), cell)),
  ];
}

function modelItem(id, model, status) {
  const isOpen = address().model === id;
  const onClick = ({ currentTarget: row }) => {
    go(isOpen ? null : id);
    row.scrollIntoView({ block: "nearest" }); // a panel above it may have closed
  };
  const selector = model.launch ? "button.opener.model" : "button.opener.model.unlaunched";
  const row = h(selector, { "aria-expanded": isOpen, onClick }, modelRow(id, model, status.time));
  return h("li", { key: id }, row, isOpen && launchesView(id, model, status));
}

export function modelsView(status) {
  const all = Object.entries(status.models);
  const open = address().model;
  const isUsed = ([, model]) => model.launch || model.state !== "stopped";
  const isListed = all.length > SHORT_LIST && all.some(isUsed) ? isUsed : (_, place) => place < SHORT_LIST;
  const short = all.filter((entry, place) => isListed(entry, place) || entry[0] === open);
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
    open != null && !Object.hasOwn(status.models, open) && h("p.notice", `There is no model named ${open}.`),
    !isConnected && h("p.notice", prose(`llama-swap: ${sentence(status.swap)}`)),
  );
}
