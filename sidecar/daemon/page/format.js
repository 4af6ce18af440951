export const GIB = 2 ** 30;
export const NONE = "–";

const ALERT_TITLES = {
  growth: "Memory growth",
  imbalance: "One card is fuller than the rest",
  intruder: "Another program took memory",
  low_headroom: "Little memory is left",
  orphan: "Processes were left behind",
  stray_context: "Stray CUDA contexts",
  sleep_residue: "A sleeping model holds memory",
  spill: "Running on the CPU",
  degraded: "Running with less than it could have",
  launch_failed: "A launch failed",
  gpu_lost: "A GPU does not answer",
  config_invalid: "A config cannot be used",
};

export function alertTitle(alert) {
  return ALERT_TITLES[alert.kind] ?? alert.kind;
}

export function size(bytes) {
  if (bytes == null) return "unknown";
  return Math.abs(bytes) >= GIB ? `${(bytes / GIB).toFixed(2)}\u00a0GiB` : `${Math.round(bytes / 2 ** 20)}\u00a0MiB`;
}

/** For a place that names the unit itself. */
export function gib(bytes) {
  return (bytes / GIB).toFixed(1);
}

export function count(number) {
  return number == null ? NONE : number.toLocaleString("en-US");
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(seconds, 0).toFixed(1))}\u00a0s`;
  if (seconds < 120) return `${Math.round(seconds)}\u00a0s`;
  if (seconds < 2 * 3600) return `${Math.round(seconds / 60)}\u00a0min`;
  return seconds < 48 * 3600 ? `${Math.round(seconds / 3600)}\u00a0h` : `${Math.round(seconds / 86400)}\u00a0days`;
}

export function ago(time, now) {
  return now - time < 10 ? "just now" : `${duration(now - time)} ago`;
}

export function date(time) {
  return new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function sentence(text) {
  return /[.!?]$/.test(text) ? text : `${text}.`;
}

/** "GPU0", or "GPU1–3, GPU5". */
export function gpuNames(indexes) {
  const runs = [];
  for (const index of [...indexes].sort((one, other) => one - other)) {
    if (runs.at(-1)?.[1] === index - 1) runs.at(-1)[1] = index;
    else runs.push([index, index]);
  }
  return runs.map(([first, last]) => (first === last ? `GPU${first}` : `GPU${first}–${last}`)).join(", ");
}

export function shellWord(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
