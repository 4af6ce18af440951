// How the models that may run together divide each card.

import { h } from "./dom.js";
import { gib, size, sum } from "./format.js";
import { more, table } from "./parts.js";
import { findingsView } from "./plan.js";
import { answerOf } from "./state.js";

const REFRESH_MS = 60000;
const COLOURS = 4;
const VISIBLE = 64 * 2 ** 20;

function segment(kind, name, bytes) {
  const label = h("span.label", h("span.what", name), h("span.amount", gib(bytes)));
  const style = { flexGrow: bytes / 2 ** 20 };
  return bytes >= VISIBLE && h(`span.share.${kind}`, { key: `${kind} ${name}`, style }, label);
}

function cardRow({ gpu, total, space, fits, models }, largest, names) {
  const idle = space - sum(models.map((each) => each.bytes));
  const segments = [
    models.map(({ model, bytes }) => segment(`tenant-${names.indexOf(model) % COLOURS}`, model, bytes)),
    segment("outsider", "Others, reserve", total - space),
    segment("idle", "Idle", idle),
  ];
  const label = models.map(({ model, bytes }) => `${model}, ${size(bytes)}`).join("; ");
  const style = { width: `${(100 * total) / largest}%` };
  return h(
    "li.gpu",
    { key: gpu },
    h("span.gpu-name", `GPU${gpu}`),
    h("span.stack", { role: "img", "aria-label": label, style }, h("span.bar", segments)),
    fits ? h("span.gpu-used.muted", `${gib(total)} GiB`) : h("strong.gpu-used.short", `${gib(-idle)} GiB short`),
  );
}

function figuresView(cards) {
  const rows = cards.flatMap(({ gpu, fits, models }) =>
    models.map(({ model, need, bytes }) => [`GPU${gpu}`, model, size(need), fits ? size(bytes) : "does not fit"]),
  );
  return table("Shares", ["Card", "Model", "Needs", "Share"], rows, 2);
}

function findings({ shortfalls, problems, unknown }) {
  const short = ({ models, gpu, bytes, last, source, companions }) =>
    `${models.join(", ")} may run together, but ${companions ? "" : "at their own values "}GPU${gpu} is ` +
    `${size(bytes)} short${last ? ` when ${last} starts last` : ""} (${source}).`;
  return [
    ...[...shortfalls.map(short), ...problems].map((text) => ({ level: "warning", text })),
    unknown.length > 0 && { level: "info", text: `Not counted until watched: ${unknown.join(", ")}.` },
  ].filter(Boolean);
}

/** Nothing where no two models may meet on a card. */
export function sharingView({ models, gpus }) {
  const version = Object.entries(models).map(([id, { state }]) => `${id} ${state}`).join();
  const packing = version && gpus.length > 0 && answerOf("together", version, REFRESH_MS).data;
  const cards = packing ? packing.cards.filter((card) => card.models.length > 1) : [];
  if (!cards.length) return null;
  const largest = Math.max(...gpus.map((gpu) => gpu.total), ...cards.map((card) => card.total));
  const names = [...new Set(cards.flatMap((card) => card.models.map(({ model }) => model)))];
  const notes = findings(packing);
  return h(
    "section.card",
    { key: "sharing", "aria-label": "Shares" },
    h("header", h("h2", "Shares"), h("span.muted", "What each model gets at its next start, in the fullest allowed combination")),
    h("ul.gpus", cards.map((card) => cardRow(card, largest, names))),
    h("footer", notes.length > 0 && findingsView(notes), more("shares", "Needs and shares", () => figuresView(cards))),
  );
}
