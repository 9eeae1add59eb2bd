// A recipe's stages as a table: as they are planned, and as they run.
import { linkTo, update } from "./address.js";
import { cost, verdict } from "./estimate.js";
import * as format from "./format.js";
import { el, fill, table } from "./parts.js";

const TITLES = ["Stage", "Layout", "Context", "Ranks", "Tokens", "Time", "GPU-hours"];

export function showStagePlans(card, { stages, totals }, current) {
  card.hidden = !current.name;
  if (card.hidden) return;
  const row = (stage) => el("tr", { onclick: () => update({ stage: stage.name }) },
    el("td", el("span.layout",
      el("input", { type: "radio", name: "stage", ariaLabel: stage.name, checked: stage === current }), stage.name)),
    el("td", el("span.layout", stage.layout, verdict(stage))),
    [format.length(stage.seq_len), format.count(stage.ranks), format.compact(stage.tokens),
      format.days(stage.days), format.rounded(stage.gpu_hours)].map((text) => el("td.number", text)));
  const total = totals && `Together ${cost(totals)}; with saves and failures, ${cost(totals.as_configured)}`;
  fill(card,
    el("div.heading", el("h2", "Stages"), el("span.muted.small", total)),
    el("div.scroll", table(TITLES, 2, stages.map(row))));
}

export function showStageRuns(part, { name, stages }, runs) {
  const items = stages.map(({ name: stage, state, step, steps }) => {
    const run = name === "." ? stage : `${name}/${stage}`;
    return { stage, state, step, steps, href: runs.has(run) && linkTo({ run }) };
  });
  const version = JSON.stringify(items);  // A link that is replaced during a click would miss it.
  if (part.dataset.version === version) return;
  part.dataset.version = version;
  part.hidden = !items.length;
  fill(part, items.map(({ stage, state, step, steps, href }) =>
    el("li", href ? el("a", { href }, stage) : el("span", stage), el(`span.pill.${state}`, state),
      el("span.muted.small", `${format.count(step)} of ${format.count(steps)} steps`))));
}
