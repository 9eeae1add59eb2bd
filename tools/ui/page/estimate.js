// One plan's figures: its speed, its memory by part against the limits, and what to book for it.
import * as format from "./format.js";
import { el, figures, fill, percent, swatch, tone } from "./parts.js";

const VERDICTS = { device: "Does not fit", host: "Lacks host memory", time: "Too slow to save on Slurm" };

export const verdict = ({ error, obstacle }) =>
  error || obstacle ? el("span.pill.failed", VERDICTS[obstacle] ?? "Cannot run") : el("span.pill.good", "Fits");
export const cost = ({ days, gpu_hours }) =>
  days == null ? "no end" : `${format.days(days)} and ${format.rounded(gpu_hours)} GPU-hours`;

export function showEstimate(card, plan, notes) {
  const remarks = [...notes, ...(plan.notes ?? [])].map((note) => el("p.note", format.sentence(note)));
  if (plan.error) {
    return fill(card, el("h1", "This layout cannot run"), el("p.problem", { role: "alert" }, plan.error), remarks);
  }
  fill(card,
    el("div.heading", el("h1", plan.layout), verdict(plan),
      el("span.muted.small.last", "Every figure is an estimate")),
    el("p.muted.small.model", `${plan.model}, in ${plan.dtype}`),
    plan.obstacle && el("p.problem", format.sentence(plan.verdict)),
    remarks,
    el("dl.figures", figures({
      "Peak memory": format.bytes(plan.peak_memory_bytes),
      "Tokens/s": format.count(plan.tokens_per_s),
      "MFU": format.share(plan.mfu),
      [`Step of ${format.compact(plan.step_tokens)} tokens`]: format.duration(plan.step_s),
      [`${format.count(plan.steps)} steps`]: format.days(plan.days),
      "GPU-hours": plan.device !== "cpu" && format.rounded(plan.gpu_hours),
      "Checkpoint": format.bytes(plan.checkpoint_bytes),
    })),
    memory(plan),
    el("dl.facts", figures(facts(plan))));
}

function memory(plan) {
  const parts = Object.entries(plan.memory_bytes)
    .map(([name, size], index) => ({ name, size, colour: tone(index) }))
    .filter(({ size }) => size);
  const scale = Math.max(plan.peak_memory_bytes, plan.card_bytes ?? plan.usable_memory_bytes);
  const usable = plan.usable_memory_bytes / scale;
  const limit = `${format.bytes(plan.usable_memory_bytes)} usable` +
    (plan.card_bytes ? ` of the card's ${format.bytes(plan.card_bytes)}` : " for a rank");
  return [
    el("div.memory",
      parts.map(({ name, size, colour }) =>
        el("i", { style: `width: ${percent(size / scale)}`, "--tone": colour, title: name })),
      el(usable > 0.5 ? "span.limit" : "span.limit.early", { "--at": percent(usable) }, limit)),
    el("div.legend", parts.map(({ name, size, colour }) =>
      el("span", swatch(colour), `${name} `, el("span.muted", format.bytes(size))))),
  ];
}

function facts({ as_configured: own, at_best: best, saving, failures, ...plan }) {
  const [needed, usable] = [plan.node_host_memory_bytes, plan.usable_host_memory_bytes];
  const hasGpus = plan.device !== "cpu";
  const booking = (outcome) => outcome.days == null ? "Failures or slurm.time would leave no time to train"
    : `${cost(outcome)}, of which ${(100 * outcome.training_share).toFixed(1)}% is training`;
  return {
    "Memory options": plan.memory_options,
    "Host memory": el(needed > usable ? "span.bad" : "span",
      `A node needs ${format.bytes(needed)} of ${format.bytes(usable)}`),
    "A save": `Pauses training for ${format.duration(saving.pause_s)}, and takes ${format.duration(saving.write_s)} ` +
      `to write at ${format.compact(saving.storage_gb_per_s)} GB/s`,
    "Failures": hasGpus && `One every ${format.duration(failures.job_mtbf_hours * 3600)}, ` +
      `and ${format.duration(failures.restart_s)} to restart`,
    "To book": hasGpus && booking(own),
    "At best": hasGpus && best.overrides.length > 0 && best.training_share > own.training_share + 0.005 &&
      [`${booking(best)}, with `, el("span.code", best.overrides.join(" "))],
  };
}
