// Small pieces that several views use.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { choose, chosen } from "./state.js";

const ICONS = {
  good: "M5 12.5l4.5 4.5L19 7.5",
  warning: "M12 5.5v8M12 18.4v.1",
  bad: "M7 7l10 10M17 7L7 17",
  info: "M12 5.5v.1M12 10.5v8",
  change: "M5 12h14M13 6l6 6-6 6",
  waiting: "M5.5 12h.1M12 12h.1M18.5 12h.1",
  chevron: "M9 6l6 6-6 6",
};

export function icon(name) {
  return h(`svg.icon.${name}`, { viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICONS[name] }));
}

export function badge(tone, text) {
  return h(`span.badge.${tone}`, text);
}

/** A button and, while it is open, its panel. `panel` is a function, so that a closed one asks for nothing. */
export function disclosure(name, kind, label, panel) {
  const isOpen = chosen(name, false);
  const button = h(`button.opener.${kind}`, { "aria-expanded": isOpen, onClick: () => choose(name, !isOpen) }, label);
  return [button, isOpen && panel()];
}

export function more(name, label, panel) {
  return h("div.more", { key: name }, disclosure(name, "link", [icon("chevron"), label], panel));
}

/** The first `textColumns` hold text, and the rest figures. */
export function table(label, headings, rows, textColumns = 1) {
  const cell = (tag) => (content, column) => h(column < textColumns ? tag : `${tag}.figure`, content);
  const line = (tag) => (cells) => h("tr", cells.map(cell(tag)));
  return h(
    "div.scroller",
    { tabindex: 0, role: "group", "aria-label": label },
    h("table", h("thead", line("th")(headings)), h("tbody", rows.map(line("td")))),
  );
}

/** `view` of an answer's data, or why there is none. */
export function loaded({ data, error }, view) {
  return data ? view(data) : h("p.muted", error ? `This cannot be shown: ${sentence(error)}` : "Loading…");
}

export function cureView(cure) {
  return cure && h("p.cure", h("strong", "What to do"), h("span", prose(cure)));
}

/** `pairs` are `[name, value]`; one with no value is left out. */
export function factsView(pairs) {
  return h("dl.facts", pairs.map(([name, value]) => value && h("div", { key: name }, h("dt", name), h("dd", value))));
}

/** Text with a button that copies it. The clipboard needs HTTPS or localhost, so the text is selected as well. */
export function copyable(text) {
  const onClick = async ({ currentTarget }) => {
    getSelection().selectAllChildren(currentTarget.previousSibling);
    await navigator.clipboard?.writeText(text).then(() => choose("copied", text), () => {});
  };
  const label = chosen("copied") === text ? "Copied" : "Copy";
  return h("span.copyable", h("code", text), h("button.link", { onClick, "aria-label": `${label} ${text}` }, label));
}

/** Messages put commands between backticks. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", part) : part));
}
