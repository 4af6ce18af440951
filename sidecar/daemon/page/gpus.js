// A stacked bar per GPU, all on one scale.

import { h } from "./dom.js";
import { NONE, gib, gpuNames, sentence, size, sum } from "./format.js";
import { disclosure, icon, more, table } from "./parts.js";

const SHARES = {
  weights: ["Weights", "The model's parameters"],
  kv: ["KV cache", "Holds the tokens of requests"],
  overhead: ["Overhead", "The CUDA context, NCCL's buffers and activations"],
  model: ["Model", "A model's memory, where its parts are not known"],
  stray: ["Strays", "CUDA contexts of the model's own processes on a card where they do not compute"],
  orphan: ["Orphans", "Processes of a model that has been stopped"],
  outsider: ["Other programs", "Memory that belongs to no model"],
  idle: ["Idle", "Unused only because another card is tighter"],
  free: ["Free", "Held by nobody"],
};
const OF_A_MODEL = new Set(["weights", "kv", "overhead", "model", "stray", "orphan"]);
const HOLDERS = {
  desktop: "Desktop",
  model: "Model",
  starting: "Starting",
  sleeper: "Asleep",
  leaving: "Leaving",
  orphan: "Orphan",
  other: "Other program",
  unattributed: "Not attributed",
};

function bytesOf(gpus, kind) {
  return sum(gpus.flatMap((gpu) => gpu.shares.filter((share) => share.kind === kind).map((share) => share.bytes)));
}

function fullName(share) {
  return share.name ? `${SHARES[share.kind][0]}: ${share.name}` : SHARES[share.kind][0];
}

function segment(share, total) {
  const isNamed = share.kind === "outsider" || share.kind === "model";
  return h(
    `span.share.${share.kind}`,
    {
      key: `${share.kind} ${share.name}`,
      title: `${fullName(share)}, ${size(share.bytes)}`,
      style: { flexGrow: (1000 * share.bytes) / total },
    },
    h(
      "span.label",
      h("span.what", (isNamed && share.name) || SHARES[share.kind][0]),
      h("span.amount", gib(share.bytes)),
    ),
  );
}

/** `[model, its shares]`, in the order of the bar. */
function byModel(gpu) {
  const owned = gpu.shares.filter((share) => OF_A_MODEL.has(share.kind));
  const models = new Set(owned.map((share) => share.name));
  return [...models].map((model) => [model, owned.filter((share) => share.name === model)]);
}

function bracket([model, shares], total) {
  const bytes = sum(shares.map((share) => share.bytes));
  return h("span.bracket", { style: { width: `${(100 * bytes) / total}%` } }, model, h("b", ` ${gib(bytes)}`));
}

function bar(gpu, largest, namesModels) {
  if (gpu.error) return h("span.stack.unread", `Cannot be read: ${sentence(gpu.error)}`);
  const models = byModel(gpu);
  const shares = [...models.flatMap(([, own]) => own), ...gpu.shares.filter((share) => !OF_A_MODEL.has(share.kind))];
  return h(
    "span.stack",
    {
      role: "img",
      "aria-label": shares.map((share) => `${fullName(share)}, ${size(share.bytes)}`).join("; "),
      style: { width: `${(100 * gpu.total) / largest}%` },
    },
    h("span.bar", shares.map((share) => segment(share, gpu.total))),
    namesModels && h("span.brackets", models.map((model) => bracket(model, gpu.total))),
  );
}

function swatch(kind) {
  return h(`span.swatch.${kind}`);
}

function details(gpu) {
  if (gpu.error) return h("div.gpu-details", h("p.about.muted", "What this card holds is not known."));
  const shares = gpu.shares.map((share) => [[swatch(share.kind), fullName(share)], size(share.bytes)]);
  const holders = gpu.holders.map((holder) => [
    holder.name,
    [HOLDERS[holder.kind], holder.model].filter(Boolean).join(": "),
    holder.pid ?? NONE,
    size(holder.bytes),
  ]);
  const about = [gpu.name, size(gpu.total), gpu.unified && "shares the host's RAM", gpu.mig && "MIG", gpu.uuid];
  return h(
    "div.gpu-details",
    table(`Memory of GPU${gpu.index}`, ["Part", "Size"], shares),
    holders.length
      ? table(`Processes on GPU${gpu.index}`, ["Process", "Belongs to", "PID", "Size"], holders, 2)
      : h("p.muted", "No process holds memory on this card."),
    h("p.about.muted", about.filter(Boolean).join(" · ")),
  );
}

function legend(gpus) {
  const kinds = Object.keys(SHARES).filter((kind) => bytesOf(gpus, kind) > 0);
  const total = (kind) => h("li", { key: kind }, swatch(kind), SHARES[kind][0], h("b", size(bytesOf(gpus, kind))));
  const meaning = (kind) => [[swatch(kind), SHARES[kind][0]], SHARES[kind][1]];
  return [
    h("ul.legend", { "aria-label": "Totals over all cards" }, kinds.map(total)),
    more("legend", "What these mean", () => table("Legend", ["Part", "Meaning"], kinds.map(meaning), 2)),
  ];
}

function idleNote(gpus) {
  const idle = gpus.filter((gpu) => bytesOf([gpu], "idle") > 0).map((gpu) => gpu.index);
  if (!idle.length) return null;
  return h(
    "p.idle-note",
    h("strong", `${size(bytesOf(gpus, "idle"))} is idle on ${gpuNames(idle)}.`),
    " A model gets the same budget on each of its cards, so the tightest one sets the limit for all.",
  );
}

function cardNames(gpus) {
  const names = gpus.map((gpu) => gpu.name).filter(Boolean);
  const counted = (name) => [name, names.filter((other) => other === name).length];
  return [...new Set(names)].map(counted).map(([name, count]) => (count > 1 ? `${count} × ${name}` : name));
}

export function gpusView({ gpus, sample_age: age }) {
  const largest = Math.max(...gpus.map((gpu) => gpu.total), 1);
  const models = new Set(gpus.flatMap((gpu) => gpu.holders.map((holder) => holder.model)).filter(Boolean));
  const row = (gpu) => [
    h("span.gpu-name", { title: gpu.name }, icon("chevron"), `GPU${gpu.index}`),
    bar(gpu, largest, models.size > 1),
    !gpu.error && h("span.gpu-used", gib(gpu.total - gpu.free), h("span.muted", ` / ${gib(gpu.total)} GiB`)),
  ];
  const item = (gpu) =>
    h("li", { key: gpu.index }, disclosure(`gpu ${gpu.index}`, "gpu", row(gpu), () => details(gpu)));
  return h(
    "section.card",
    { key: "gpus", "aria-label": "GPU memory" },
    h("header", h("h2", "GPU memory"), gpus.length > 0 && h("span.muted", cardNames(gpus).join(" · "))),
    gpus.length
      ? [h("ul.gpus", gpus.map(item)), h("footer", legend(gpus), idleNote(gpus))]
      : h("p.empty", age == null ? "The GPUs have not been read yet." : "No GPU can be seen from here."),
  );
}
