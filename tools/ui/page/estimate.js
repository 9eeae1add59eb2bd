// One plan's figures, and its memory by part against the limit.
import * as format from "./format.js";
import { el, figures, fill, percent, swatch, tone } from "./parts.js";

function booking({ as_configured: own, at_best: best, saving, failures }) {
  const cost = ({ days, gpu_hours, training_share }) => days == null ? "the run would never end" :
    `${format.share(training_share)} of the time is training: ${format.duration(days * 86400)} and ` +
    `${format.compact(gpu_hours)} GPU-hours`;
  return `A save pauses training for ${format.duration(saving.pause_s)}, and takes ` +
    `${format.duration(saving.write_s)} to write at ${format.count(saving.storage_gb_per_s)} GB/s. ` +
    `With a failure every ${format.duration(failures.job_mtbf_hours * 3600)}, ${cost(own)}.` +
    (best.overrides.length ? ` With ${best.overrides.join(" ")}, ${cost(best)}.` : "");
}

export function showEstimate(card, plan) {
  const parts = Object.entries(plan.memory_bytes)
    .map(([name, size], index) => ({ name, size, colour: tone(index) }))
    .filter(({ size }) => size);
  const scale = Math.max(plan.peak_memory_bytes, plan.card_bytes ?? plan.usable_memory_bytes);
  const usable = plan.usable_memory_bytes / scale;
  const limit = `${format.bytes(plan.usable_memory_bytes)} usable` +
    (plan.card_bytes ? ` of the card's ${format.bytes(plan.card_bytes)}` : " for a rank");
  fill(card,
    el("div.heading",
      el("h1", plan.layout),
      el(plan.fits ? "span.pill.good" : "span.pill.failed", plan.fits ? "Fits" : "Does not fit"),
      el("span.muted.small", `${plan.dtype}, memory: ${plan.memory_options}`),
      el("span.muted.small.last", "Every figure is an estimate")),
    !plan.fits && el("p.problem", plan.verdict),
    plan.fits && plan.refusal && el("p.problem", `ithaca submit would refuse it: ${plan.refusal}`),
    el("dl.figures", figures({
      "Peak memory": format.bytes(plan.peak_memory_bytes),
      "Tokens/s": format.count(plan.tokens_per_s),
      "MFU": format.share(plan.mfu),
      [`Step of ${format.compact(plan.step_tokens)} tokens`]: format.duration(plan.step_s),
      [`${format.count(plan.steps)} steps`]: format.duration(plan.days * 86400),
      "Checkpoint": format.bytes(plan.checkpoint_bytes),
    })),
    el("p.muted.small", booking(plan)),
    el("div.memory",
      parts.map(({ name, size, colour }) =>
        el("i", { style: `width: ${percent(size / scale)}`, "--tone": colour, title: name })),
      el(usable > 0.3 ? "span.limit" : "span.limit.early", { "--at": percent(usable) }, limit)),
    el("div.legend", parts.map(({ name, size, colour }) =>
      el("span", swatch(colour), `${name} `, el("span.muted", format.bytes(size))))));
}
