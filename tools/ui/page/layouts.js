// The ranked layouts. Picking one writes its keys into the overrides, so the form alone says what will run.
import { update } from "./address.js";
import { ask } from "./api.js";
import * as format from "./format.js";
import { el, fill, table } from "./parts.js";

const OBSTACLES = { device: "does not fit", host: "lacks host memory", time: "too slow to save" };
let wanted, searching = Promise.resolve();

const heading = (note) => el("div.heading", el("h2", "Layouts"), el("span.muted.small", note));
const change = (changes) => update(changes, { remember: true });

export function showLayouts(card, shown, stage) {
  if (wanted?.shown === shown && wanted.stage === stage) return;
  const own = (wanted = { shown, stage });
  card.classList.add("stale");
  card.inert = true;  // Its rows would write overrides that are out of date.
  fill(card, heading("Searching…"), card.querySelector(".scroll"));
  // A search for an older form is never begun.
  searching = searching.then(async () => {
    if (own !== wanted) return;
    const found = await ask("search", { choices: shown.choices, stage: stage.name }).catch((error) => error);
    if (own !== wanted) return;
    card.classList.remove("stale");
    card.inert = false;
    if (found instanceof Error) return fill(card, heading(""), el("p.problem", found.message));
    fill(card, heading("Fastest first, by estimate"), limits(found, stage), found.layouts.length > 0 &&
      el("div.scroll", table(["Layout", "Memory options", "Peak", "Tokens/s", "MFU"], 2, found.layouts.map(row))));
  });
}

function limits({ layouts, unpicked, none_in_time, longest_context: tokens, ranks_that_fit: ranks }, stage) {
  // The fields hold for every stage, so in a recipe these are no buttons.
  const offer = (text, changes) =>
    stage.name ? text : el("button.link", { onclick: () => change({ ...changes, overrides: unpicked }) }, text);
  const noneFits = !none_in_time && layouts.every(({ fits }) => !fits);
  const these = stage.ranks > 1 ? `${format.count(stage.ranks)} ranks` : "one rank";
  const more = ranks ? [" It would run on ", offer(format.count(ranks), { ranks: `${ranks}` }), "."] : [];
  return [
    noneFits && el("p.problem", `No layout fits on ${these}.`, more),
    none_in_time && el("p.note", "The steps take too long for a Slurm job to save before its time limit.", more),
    tokens && el("p.muted.small", "The longest context that fits is about ",
      offer(format.count(tokens), { seq_len: format.count(tokens) }), " tokens."),
  ];
}

function row(entry) {
  const radio = el("input", { type: "radio", name: "layout", checked: entry.is_picked });
  const notes = [
    entry.is_own && "as configured",
    entry.parallel.pp_interleave > 1 && "interleaved",
    entry.micro_batch > 1 && `micro-batch ${entry.micro_batch}`,
  ];
  const name = el("span.layout", radio, entry.layout, el("span.muted.small", notes.filter(Boolean).join(", ")),
    entry.obstacle && el("span.pill.failed", OBSTACLES[entry.obstacle]));
  radio.ariaLabel = entry.layout;
  return el("tr", { onclick: () => change({ overrides: entry.overrides }) },
    el("td", name),
    el("td.muted.options", { title: entry.memory_options }, entry.memory_options),
    el(entry.obstacle === "device" ? "td.number.bad" : "td.number", format.bytes(entry.peak_memory_bytes)),
    el("td.number", format.count(entry.tokens_per_s)),
    el("td.number", format.share(entry.mfu)));
}
