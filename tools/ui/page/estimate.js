// One plan's figures, and its memory by part against the limit.
import * as format from "./format.js";
import { el, figures, fill, percent, swatch, tone } from "./parts.js";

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
    el("dl.figures", figures({
      "Peak memory": format.bytes(plan.peak_memory_bytes),
      "Tokens/s": format.count(plan.tokens_per_s),
      "MFU": format.share(plan.mfu),
      [`Step of ${format.compact(plan.step_tokens)} tokens`]: format.duration(plan.step_s),
      [`${format.count(plan.steps)} steps`]: format.duration(plan.days * 86400),
      "Checkpoint": format.bytes(plan.checkpoint_bytes),
    })),
    el("div.memory",
      parts.map(({ name, size, colour }) =>
        el("i", { style: `width: ${percent(size / scale)}`, "--tone": colour, title: name })),
      el(usable > 0.3 ? "span.limit" : "span.limit.early", { "--at": percent(usable) }, limit)),
    el("div.legend", parts.map(({ name, size, colour }) =>
      el("span", swatch(colour), `${name} `, el("span.muted", format.bytes(size))))));
}
