// A launch's memory over time. The lines stretch with the page, and the labels are HTML, so nothing is measured.

import { h } from "./dom.js";
import { GIB, alertTitle, date, duration, gib, size } from "./format.js";
import { cureView, more, prose } from "./parts.js";
import { choose, chosen } from "./state.js";

const PHASES = { context: "CUDA context", weights: "Weights", kv_cache: "KV cache", ready: "Ready", ended: "Ended" };
const START_WIDTH = 40; // percent: a start of a minute stays readable beside a run of a week
const FLAG_WIDTH = 6;
const FLAG_ROWS = 3;
const FLAG_HEIGHT = 20; // pixels
const VISIBLE = 0.005; // of the height
const MOST_ALERTS = 12;
const MOST_NAMES = 4;

/** Seconds to percent of the width, with the times to label. */
function timeScale(readyAfter, end) {
  if (!readyAfter || (100 * readyAfter) / end > START_WIDTH) {
    return { x: (t) => (100 * t) / end, ticks: [0, end / 2, end], isSplit: false };
  }
  const later = (t) => START_WIDTH + ((100 - START_WIDTH) * (t - readyAfter)) / (end - readyAfter);
  const x = (t) => (t <= readyAfter ? (START_WIDTH * t) / readyAfter : later(t));
  return { x, ticks: [0, readyAfter, (readyAfter + end) / 2, end], isSplit: true };
}

function sizeTicks(total) {
  const step = GIB * 2 ** Math.ceil(Math.log2(total / GIB / 4));
  return [0, 1, 2, 3].map((place) => place * step).filter((bytes) => bytes < 0.9 * total);
}

function marksOf({ launch, alerts }) {
  const execTime = launch.time + (launch.launched ?? launch.began) - launch.began;
  const phases = Object.keys(PHASES)
    .filter((name) => launch.seen.phases[name] != null)
    .map((name, place) => ({ kind: "phase", flag: place + 1, t: launch.seen.phases[name], text: PHASES[name] }));
  const raised = [...alerts]
    .sort((one, other) => one.opened - other.opened)
    .slice(-MOST_ALERTS)
    .map((alert, place) => ({
      kind: "raised",
      flag: String.fromCharCode("A".charCodeAt(0) + place),
      t: Math.max((alert.repeated ?? alert.opened) - execTime, 0),
      text: `Alert: ${alertTitle(alert)}`,
      alert,
    }));
  return [...phases, ...raised].sort((one, other) => one.t - other.t);
}

/** The row of each flag: one that would cover an earlier one goes higher. */
function flagRows(places) {
  const ends = Array(FLAG_ROWS).fill(-Infinity);
  return places.map((place) => {
    const free = ends.findIndex((end) => place - end >= FLAG_WIDTH);
    const row = free < 0 ? ends.indexOf(Math.min(...ends)) : free;
    ends[row] = place;
    return row;
  });
}

function plot(samples, gpus, picked, marks, scale) {
  const { total } = gpus[picked];
  const y = (bytes, place = picked) => (100 - (100 * bytes) / gpus[place].total).toFixed(2);
  const points = (part, place) =>
    samples.map((sample) => `${scale.x(sample[0]).toFixed(2)},${y(sample[part][place] ?? 0, place)}`).join("L");
  const area = (part) => `M${scale.x(samples[0][0])},100L${points(part, picked)}V100Z`;
  const level = (bytes, label) => h("span.level", { style: { top: `${y(bytes)}%` } }, h("span", label));
  const rows = flagRows(marks.map((mark) => scale.x(mark.t)));
  const flag = (mark, place) =>
    h(
      `span.mark.${mark.kind}`,
      { style: { left: `${scale.x(mark.t)}%`, top: `${-FLAG_HEIGHT * (rows[place] + 1) - 2}px` } },
      h(`span.flag.${mark.kind}`, mark.flag),
    );
  return h(
    "div.plot",
    {
      role: "img",
      "aria-label": "Each GPU's memory over time. Its marks are listed below.",
      style: { marginTop: `${FLAG_HEIGHT * (Math.max(...rows, 0) + 1) + 10}px` },
    },
    sizeTicks(total).map((bytes) => level(bytes, bytes / GIB)),
    level(total, `${gib(total)}\u00a0GiB`),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      h("path.others", { d: area(2) }),
      h("path.own", { d: area(1) }),
      h("path.edge", { d: `M${points(1, picked)}` }),
      gpus.map((_, place) => place !== picked && h("path.line", { d: `M${points(2, place)}` })),
      h("path.picked", { d: `M${points(2, picked)}` }),
    ),
    marks.map(flag),
    h("div.ticks", scale.ticks.map((t) => h("span", { style: { left: `${scale.x(t)}%` } }, duration(t)))),
  );
}

/** The names of the other programs and models on a card: in the record, and now if the launch still runs. */
function othersOn(index, { launch: { id, plan, seen }, cards }) {
  const own = new Set(seen.members.map((member) => member.id.pid));
  const planned = plan?.gpus.find((gpu) => gpu.index === index)?.holders ?? [];
  const present = (!seen.outcome && cards.find((gpu) => gpu.index === index)?.holders) || [];
  const holders = [...Object.values(seen.holders).flatMap((moment) => moment[index] ?? []), ...planned, ...present];
  const others = holders.filter((each) => each.launch !== id && each.kind !== "unattributed" && !own.has(each.pid));
  others.sort((one, other) => other.bytes - one.bytes);
  return [...new Set(others.map((holder) => holder.model ?? holder.name))].slice(0, MOST_NAMES);
}

function alertsView(launch, marks) {
  const raised = marks.filter((mark) => mark.alert);
  const item = ({ flag, alert }) =>
    h(
      "li.warning",
      { key: `${alert.key} ${alert.opened}` },
      h("span.flag.raised", flag),
      h(
        "div",
        h("p", prose(alert.message)),
        alert.kind !== "launch_failed" && cureView(alert.cure), // the launch's own is above, and newer
        alert.closed && h("p.muted", `Closed ${date(alert.closed)}.`),
      ),
    );
  return raised.length > 0 && more(`alerts of ${launch.id}`, "Its alerts", () => h("ul.findings", raised.map(item)));
}

export function timelineView(detail) {
  const { launch, samples, why } = detail;
  const { gpus, ready_after: readyAfter } = launch.seen;
  const marks = marksOf(detail);
  if (samples.length < 2 || !gpus.length) {
    return [h("p.muted.unplotted", "No GPU memory is on record for it."), alertsView(launch, marks)];
  }
  const leastFree = gpus.map(({ total }, place) => total - Math.max(...samples.map(([, , used]) => used[place] ?? 0)));
  const hasFailed = (place) => gpus[place].index === why.ending.gpu;
  const places = [...gpus.keys()];
  places.sort((one, other) => hasFailed(other) - hasFailed(one) || leastFree[one] - leastFree[other]);
  const picked = chosen(`card of ${launch.id}`, places[0]);
  const scale = timeScale(readyAfter, Math.max(samples.at(-1)[0], ...marks.map((mark) => mark.t), 0.1));
  const name = `GPU${gpus[picked].index}`;
  const hasOthers = samples.some(([, own, used]) => used[picked] - own[picked] > VISIBLE * gpus[picked].total);
  const others = othersOn(gpus[picked].index, detail).join(", ");
  const areAlike = gpus.every(({ total }) => Math.abs(total - gpus[picked].total) < GIB / 2);
  const chip = (place) =>
    h(
      "button.chip",
      { key: place, "aria-pressed": place === picked, onClick: () => choose(`card of ${launch.id}`, place) },
      h("strong", `GPU${gpus[place].index}`),
      h("span", ` ${size(leastFree[place])}`),
    );
  const key = (mark) => h("li", h(`span.flag.${mark.kind}`, mark.flag), mark.text, h("b", duration(mark.t)));
  return h(
    "figure.timeline",
    plot(samples, gpus, picked, marks, scale),
    h("ul.legend", marks.map(key)),
    h(
      "ul.legend",
      h("li", h("span.swatch.own"), `This launch on ${name}`),
      hasOthers && h("li", h("span.swatch.others"), `Others on ${name}`, others && h("b", others)),
      gpus.length > 1
        ? h("li", h("span.swatch.line"), areAlike ? "Its other cards" : "Its other cards, each against its own size")
        : h("li", "Least free", h("b", size(leastFree[0]))),
      scale.isSplit && h("li", "The start is drawn wider than the rest."),
    ),
    gpus.length > 1 &&
      h("div.chips", { role: "group", "aria-label": "Cards" }, h("span.muted", "Least free"), places.map(chip)),
    alertsView(launch, marks),
  );
}
