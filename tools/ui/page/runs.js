// The Runs view: the list, which runs are overlaid, and keeping it all up to date.
import { get } from "./api.js";
import { loadPlotly, showCharts } from "./charts.js";
import * as format from "./format.js";
import { $, el, fill, setText, share, tone } from "./parts.js";
import { showRun } from "./run.js";

const EVERY_MS = 1500;
const MAX_OVERLAID = 7;  // with the current run, one for each colour
const items = new Map();  // by name
let current, overlaid = [], timer, rounds = 0;

$("#filter").oninput = refresh;
document.addEventListener("visibilitychange", refresh);
document.addEventListener("runchanged", refresh);

export function showRuns(name) {
  current = name ?? current;
  loadPlotly();
  refresh();
}

async function refresh() {
  const round = ++rounds;
  clearTimeout(timer);
  if ($("#runs").hidden || document.hidden) return;
  try {
    const { runs, slurm_error } = await get("runs");
    if (round !== rounds) return;
    const byName = new Map(runs.map((run) => [run.name, run]));
    if (!byName.has(current)) current = runs.toSorted((a, b) => b.changed_at - a.changed_at)[0]?.name;
    overlaid = overlaid.filter((name) => byName.has(name));
    const shown = [...new Set([current, ...overlaid])];
    $("#no-runs").hidden = runs.length > 0;
    $("#run-list").hidden = $("#run").hidden = !runs.length;
    setText($("#slurm-error"), slurm_error && `Slurm does not answer, so states may be out of date. ${slurm_error}`);
    showList(runs, shown);
    if (!runs.length) return;
    const run = await get("run", { name: current });
    if (round !== rounds) return;
    showRun(run);
    await showCharts([run, ...shown.slice(1).map((name) => byName.get(name))]);
  } catch (error) {
    if ($("#offline").hidden) setText($("#action-error"), error.message);
  } finally {
    if (round === rounds) timer = setTimeout(refresh, EVERY_MS);
  }
}

function showList(runs, shown) {
  const list = $("#run-list ul"), wanted = $("#filter").value.toLowerCase();
  const rows = runs.filter(({ name }) => name.toLowerCase().includes(wanted)).map((run) => item(run, shown));
  if (rows.length !== list.children.length || rows.some((row, i) => row !== list.children[i])) fill(list, rows);
}

function item({ name, state, step, steps, last }, shown) {
  if (!items.has(name)) {
    const toggle = ({ target }) => {
      overlaid = [...overlaid.filter((other) => other !== name), ...(target.checked ? [name] : [])];
      refresh();
    };
    items.set(name, el("li",
      el("input", { type: "checkbox", ariaLabel: `Overlay ${name}`, onchange: toggle }),
      el("a", { href: `#runs/${encodeURIComponent(name)}`, title: name })));
  }
  const row = items.get(name), [box, link] = row.children, place = shown.indexOf(name);
  row.classList.toggle("current", name === current);
  row.style.setProperty("--tone", place < 0 ? "var(--muted)" : tone(place));
  box.checked = place >= 0;
  box.disabled = place < 0 && overlaid.length >= MAX_OVERLAID;
  fill(link,
    el("b", name), el(`span.pill.${state}`, state),
    el("span.muted.small", `step ${format.count(step)}`, steps && ` of ${format.count(steps)}`),
    el("span.muted.small.number", last.loss != null && `loss ${format.precise(last.loss)}`),
    share(steps && step ? [[0, Math.min(step, steps)]] : [], steps));
  return row;
}
