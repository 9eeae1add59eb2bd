// The Runs view: the list, and keeping it and the selected run up to date.
import { linkTo, state, update } from "./address.js";
import { get } from "./api.js";
import { loadPlotly, showCharts } from "./charts.js";
import * as format from "./format.js";
import { $, el, fill, setText, setValue, share, tone } from "./parts.js";
import { hideOtherRun, showRun } from "./run.js";

const EVERY_MS = 1500;
const MAX_OVERLAID = 7;  // With the selected run, there is one for each colour.
const items = new Map();  // It has the list's rows by name.
let runs = new Map(), timer, rounds = 0;

$("#filter").oninput = ({ target }) => update({ filter: target.value });
document.addEventListener("visibilitychange", refresh);
document.addEventListener("runchanged", refresh);

const overlaid = () => state.overlay.filter((name) => runs.has(name) && name !== state.run).slice(0, MAX_OVERLAID);

export function showRuns() {
  loadPlotly();
  setValue($("#filter"), state.filter);
  hideOtherRun();
  showList();
  refresh();
}

async function refresh() {
  const round = ++rounds;
  clearTimeout(timer);
  if (state.view !== "runs" || document.hidden) return;
  try {
    const listed = await get("runs");
    if (round !== rounds) return;
    runs = new Map(listed.runs.map((run) => [run.name, run]));
    const newest = listed.runs.toSorted((a, b) => b.changed_at - a.changed_at)[0];
    if (newest && !state.run) return update({ run: newest.recipe ?? newest.name });
    $("#no-runs").hidden = Boolean(state.run);
    $("#run-list").hidden = $("#selection").hidden = !state.run;
    setText($("#slurm-error"),
      listed.slurm_error && `Slurm does not answer, so states may be out of date. ${listed.slurm_error}`);
    showList();
    if (!state.run) return;
    const run = await get("run", { name: state.run }).catch((error) => error);
    if (round !== rounds) return;
    showRun(run, runs);
    if (run instanceof Error) return;
    await showCharts([run, ...overlaid().map((name) => runs.get(name))]);
    setText($("#read-error"), "");
  } catch (error) {
    setText($("#read-error"), error.message);
  } finally {
    if (round === rounds) timer = setTimeout(refresh, EVERY_MS);
  }
}

function showList() {
  const list = $("#run-list ul"), wanted = state.filter.toLowerCase();
  const rows = [...runs.values()].filter(({ name }) => name.toLowerCase().includes(wanted)).map(item);
  if (rows.length !== list.children.length || rows.some((row, i) => row !== list.children[i])) fill(list, rows);
}

function item({ name, recipe, state: status, step, steps, last }) {
  if (!items.has(name)) {
    const toggle = ({ target }) =>
      update({ overlay: [...state.overlay.filter((other) => other !== name), ...(target.checked ? [name] : [])] });
    items.set(name, el("li",
      el("input", { type: "checkbox", ariaLabel: `Overlay ${name}`, onchange: toggle }), el("a", { title: name })));
  }
  const row = items.get(name), [box, link] = row.children, place = [state.run, ...overlaid()].indexOf(name);
  row.classList.toggle("current", name === state.run);
  row.classList.toggle("stage", Boolean(recipe));
  row.style.setProperty("--tone", place < 0 ? "var(--muted)" : tone(place));
  box.checked = place >= 0;
  box.disabled = place < 0 && overlaid().length >= MAX_OVERLAID;
  link.href = linkTo({ run: name });
  fill(link,
    el("b", name), el(`span.pill.${status}`, status),
    el("span.muted.small", `step ${format.count(step)}`, steps && ` of ${format.count(steps)}`),
    el("span.muted.small.number", last.loss != null && `loss ${format.precise(last.loss)}`),
    share(steps && step ? [[0, Math.min(step, steps)]] : [], steps));
  return row;
}
