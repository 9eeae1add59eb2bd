// The Plan view: its form, the ranked layouts, and launching.
import { post } from "./api.js";
import { showEstimate } from "./estimate.js";
import * as format from "./format.js";
import { $, el, explain, fill, placesToRun, table, whileBusy } from "./parts.js";
import { showPicture } from "./picture.js";

const form = $("#choices"), launch = $("#launch"), fields = form.elements;
const TYPING_MS = 350;
let options, typing, searching = Promise.resolve();
let layout = "";  // the overrides of the picked layout; none for the config's own
let placeChosen = false;
let edits = 0, plans = 0;  // an answer to an earlier one is dropped

const choices = () => ({ ...Object.fromEntries(new FormData(form)), layout });
const runName = () => launch.elements.name.value.trim() || fields.preset.value;
const heading = (note) => el("div.heading", el("h2", "Layouts"), el("span.muted.small", note));

export function setUpPlan(given) {
  options = given;
  const presets = options.presets.toSorted((a, b) => a.parameters - b.parameters);
  const option = ({ name, parameters }) => el("option", { value: name }, `${name} (${format.compact(parameters)})`);
  fill(fields.preset,
    el("optgroup", { label: "Models" }, presets.filter((preset) => !preset.ranks).map(option)),
    el("optgroup", { label: "Recipes" }, presets.filter((preset) => preset.ranks).map(option)));
  fill(fields.hardware, options.hardware.map(({ name, gib }) =>
    el("option", { value: name }, gib ? `${name.toUpperCase()}, ${Math.round(gib)} GiB` : "This machine's CPU")));
  placesToRun(launch.elements.where, options.slurm);
  fields.preset.value = "llama3.1-8b-128k";
  takePreset();
  form.oninput = ({ target }) => {
    if (target === fields.preset) takePreset();
    if (target === fields.hardware) suggestPlace();
    edited(target.matches("select") ? 0 : TYPING_MS);
  };
  form.onsubmit = (event) => event.preventDefault();
  launch.oninput = () => explain(launch);
  launch.elements.where.onchange = () => { placeChosen = true; };
  launch.onsubmit = start;
  $("#download").onclick = download;
}

export function showPlan() {
  if (!edits) edited(0);
}

function takePreset() {
  const preset = options.presets.find(({ name }) => name === fields.preset.value), small = preset.parameters < 1e7;
  fields.seq_len.value = format.length(preset.seq_len);
  fields.ranks.value = preset.ranks ?? (small ? 2 : 8);
  if (small || !edits || fields.hardware.value === "cpu") fields.hardware.value = small ? "cpu" : "h100";
  fields.data.placeholder = preset.data || "corpus/web corpus/code";
  launch.elements.name.placeholder = preset.name;
  suggestPlace();
}

function suggestPlace() {
  if (!placeChosen) launch.elements.where.value = options.slurm && fields.hardware.value !== "cpu" ? "slurm" : "local";
}

function edited(wait) {
  const edit = ++edits;
  plans++;
  layout = "";
  $("#ranks-label").textContent = fields.hardware.value === "cpu" ? "Ranks" : "GPUs";
  $("#launch-button").disabled = $("#download").disabled = true;
  for (const card of $("#plan .content").children) card.classList.add("stale");
  clearTimeout(typing);
  typing = setTimeout(async () => {
    if (!(await plan()) || edit !== edits) return;
    fill($("#layouts"), heading("Searching…")).classList.remove("stale");
    searching = searching.then(() => edit === edits && search(edit));  // a search for an older form is never begun
  }, wait);
}

// False if the form has a fault that no layout would mend.
async function plan() {
  const asked = ++plans, answer = await post("plan", { choices: choices() }).catch((error) => error);
  if (asked !== plans) return false;
  const failed = answer instanceof Error, inForm = failed && answer.field !== "layout";
  explain(form, inForm ? answer : null);
  explain(launch);
  $("#launch-button").disabled = failed || !answer.fits;
  $("#download").disabled = failed;
  if (inForm) return false;
  $("#picture").hidden = failed;
  for (const card of [$("#estimate"), $("#picture")]) card.classList.remove("stale");
  if (failed) {
    fill($("#estimate"), el("h1", "This layout cannot run"), el("p.problem", { role: "alert" }, answer.message));
  } else {
    showEstimate($("#estimate"), answer);
    showPicture($("#picture"), answer.picture);
  }
  return true;
}

async function search(edit) {
  const card = $("#layouts");
  const found = await post("search", { choices: choices() }).catch((error) => error);
  if (edit !== edits) return;
  if (found instanceof Error) return fill(card, heading(""), el("p.problem", found.message));
  const { ranked } = found, own = { ...found.own, overrides: "" };
  const same = ranked.findIndex((entry) => entry.layout === own.layout && entry.step_s === own.step_s);
  const entries = same < 0 ? [own, ...ranked] : ranked.with(same, own);
  // A layout that the user has typed stays, with its explanation. A preset's gives way to one that fits.
  if (!own.fits && ranked.length && !fields.overrides.value.includes("parallel.")) pick(ranked[0].overrides);
  const tokens = format.count(found.longest_context), ranks = format.count(found.ranks_that_fit);
  const longest = tokens && `The longest context that fits is about ${tokens} tokens.`;
  const more = ranks ? `It would fit on ${ranks}.` : "Nor would many more do.";
  fill(card,
    heading(`Fastest first, by estimate. ${longest || ""}`),
    !ranked.length && el("p.problem", `No layout fits on ${fields.ranks.value} ranks. ${more}`),
    table(["Layout", "Memory options", "Peak", "Tokens/s", "MFU"], 2, entries.map(row)));
}

function row(entry) {
  const radio = el("input", { type: "radio", name: "layout", checked: entry.overrides === layout });
  radio.onchange = () => pick(entry.overrides);
  const notes = [
    !entry.overrides && "as configured",
    entry.parallel?.pp_interleave > 1 && "interleaved",
    entry.micro_batch > 1 && `micro-batch ${entry.micro_batch}`,
  ];
  const cells = entry.error ? [el("td.bad.small", { colSpan: 4 }, entry.error)] : [
    el("td.muted", entry.memory_options),
    el(entry.fits ? "td.number" : "td.number.bad", format.bytes(entry.peak_memory_bytes), !entry.fits && ", no fit"),
    el("td.number", format.count(entry.tokens_per_s)),
    el("td.number", format.share(entry.mfu)),
  ];
  const name = el("label.inline", radio, entry.layout, el("span.muted.small", notes.filter(Boolean).join(", ")));
  return el("tr", { title: entry.overrides, onclick: () => radio.checked || radio.click() }, el("td", name), cells);
}

function pick(overrides) {
  layout = overrides;
  plan();
}

function explainAnywhere(error) {
  explain(form, fields[error.field] ? error : null);
  explain(launch, fields[error.field] ? null : error);
}

async function download() {
  try {
    const { yaml } = await post("plan", { choices: choices(), name: runName() });
    const href = URL.createObjectURL(new Blob([yaml], { type: "application/yaml" }));
    el("a", { href, download: `${runName().split("/").pop()}.yaml` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    explainAnywhere(error);
  }
}

async function start(event) {
  event.preventDefault();
  const request = { choices: choices(), name: runName(), where: launch.elements.where.value };
  try {
    const busy = request.where === "slurm" ? "Submitting…" : "Launching…";
    const { name } = await whileBusy($("#launch-button"), busy, () => post("launch", request));
    location.hash = `#runs/${encodeURIComponent(name)}`;
  } catch (error) {
    explainAnywhere(error);
  }
}
