// A heat map of one statistic, by layer and step. Its columns are equally wide, so one skipped step is easy to see.
import { state, update } from "./address.js";
import { get } from "./api.js";
import { frame, SETTINGS } from "./axes.js";
import * as format from "./format.js";
import { $, asText, css, el, fill, setText, swatch } from "./parts.js";
import { isDragging, zoom, zoomTo } from "./zoom.js";

const NOT_FINITE = { inf: "#ff2020", "-inf": "#ff2020", nan: "#ff8ad8" };  // Viridis has neither colour.
const LINEAR = ["attention_lse", "train_loss"];  // These are logarithms already.
const MOST_TICKS = 8;
const plot = $("#layer-map"), choice = $("#layer-statistic"), relative = $("#layer-relative");
let shown, version, drawn, rounds = 0;

fill($("#layer-legend"), ["inf", "nan"].map((name) => el("span", swatch(NOT_FINITE[name]), name)),
  el("span", el("span", { style: "color: var(--bad)" }, "✕"), " skipped"));
choice.onchange = () => update({ statistic: choice.value });
relative.onchange = () => update({ relative: relative.checked ? "1" : "" });

export async function showLayers({ name, step, changed_at }) {
  relative.checked = Boolean(state.relative);
  const statistic = state.statistic || "grad_norm", round = ++rounds;
  const wanted = JSON.stringify([name, step, changed_at, zoom(), statistic]);
  if (wanted !== version) {
    const answer = await get("layers", { name, statistic, ...zoom() });
    if (round !== rounds || isDragging()) return;
    [shown, version] = [answer, wanted];
  }
  const all = JSON.stringify([shown, relative.checked, css("--text")]);
  if (all === drawn) return;
  drawn = all;
  $("#layers").hidden = !shown.statistics.length;
  if (!shown.statistics.length) return;
  if (shown.statistics.join() !== [...choice.options].map(({ value }) => value).join()) {
    fill(choice, shown.statistics.map((value) => el("option", { value }, value)));
  }
  choice.value = shown.statistic;
  setText($("#layers h2"), shown.stage ? `By layer, in the stage ${shown.stage}` : "By layer");
  const [at, where] = shown.not_finite ?? [];
  setText($("#layer-fault"), where ? `Not finite at step ${format.count(at)}: ${where}` : "");
  draw();
}

function draw() {
  const isNew = !plot.on;
  Plotly.react(plot, traces(), layout(), SETTINGS);
  if (!isNew) return;
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_relayout", (change) => {
    const [first, last] = [0, 1].map((end) => shown.steps[
      Math.min(shown.steps.length - 1, Math.max(0, Math.round(change[`xaxis.range[${end}]`])))]);
    if (first && last) zoomTo([first[0] - 0.5, last[1] + 0.5]);
  });
}

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const short = (value) => `${Number(value.toPrecision(2)).toExponential()}`.replace(/^.*e[+-][0-3]$/, Number);

function traces() {
  const { statistic, places, steps, skipped, values } = shown, isLog = !LINEAR.includes(statistic);
  let middle = 0;
  const scaled = values.map((column) => {
    const cells = column.map((value) => (typeof value !== "number" ? null : isLog ? Math.log10(value) : value));
    // The layers that are still finite have another median, so such a step keeps that of the one before.
    const isFinite = !column.some((value) => value in NOT_FINITE);
    if (relative.checked && isFinite) middle = median(cells.filter(Number.isFinite)) ?? middle;
    return cells.map((cell) => (cell === null ? null : cell - middle));
  });
  // One exploded step would give all others the same colour, so skipped steps do not set the scale.
  const usual = scaled.filter((_, at) => !skipped[at]).flat().filter(Number.isFinite);
  const sorted = Float64Array.from(usual.length ? usual : scaled.flat().filter(Number.isFinite)).sort();
  const zmin = sorted[0] ?? 0, zmax = Math.max(sorted.at(-1) ?? 0, zmin + 0.1);
  const byPlace = (cell) => places.map((_, place) => values.map((column, at) => cell(column[place], at, place)));
  const text = byPlace((value, at, place) => {
    const [first, last] = steps[at].map(format.count), name = asText(places[place]);
    const when = first === last ? `step ${first}` : `the outlier of steps ${first} to ${last}`;
    const where = /^\d+$/.test(name) ? `layer ${name}` : name;
    return `<b>${value}</b><br>${where}<br>${when}${skipped[at] ? ", skipped" : ""}`;
  });
  const common = { type: "heatmap", text, hoverinfo: "text", hoverongaps: false };
  const tickvals = [0, 0.25, 0.5, 0.75, 1].map((share) => zmin + share * (zmax - zmin));
  const ticktext = tickvals.map((z) => (isLog ? short(10 ** z) + (relative.checked ? "×" : "") : z.toPrecision(3)));
  const marked = steps.map((_, at) => at).filter((at) => skipped[at]);
  return [
    {
      ...common, zmin, zmax, colorscale: "Viridis", colorbar: { tickvals, ticktext, thickness: 10, outlinewidth: 0 },
      z: byPlace((_, at, place) => (scaled[at][place] === null ? null : Math.max(zmin, scaled[at][place]))),
    },
    {
      ...common, zmin: 0, zmax: 1, colorscale: [[0, NOT_FINITE.inf], [1, NOT_FINITE.nan]], showscale: false,
      z: byPlace((value) => (value in NOT_FINITE ? Number(value === "nan") : null)),
    },
    {
      x: marked, y: marked.map(() => 0), yaxis: "y2", mode: "markers", hoverinfo: "skip",
      marker: { symbol: "x-thin", size: 7, line: { color: css("--bad"), width: 1.5 } },
    },
  ];
}

function ticks(labels, most) {
  const every = Math.ceil(labels.length / most), last = labels.length - 1;
  const tickvals = labels.map((_, at) => at).filter((at) => at === last || (at % every === 0 && last - at > every / 2));
  return { tickvals, ticktext: tickvals.map((at) => labels[at]), showgrid: false, zeroline: false, automargin: true };
}

function layout() {
  const { places, steps } = shown, height = Math.max(150, Math.min(520, 50 + 16 * places.length));
  const labels = steps.map(([first]) => format.count(first));
  return {
    ...frame(),
    height,
    margin: { l: 48, r: 14, t: 0, b: 24 },
    showlegend: false,
    xaxis: { ...ticks(labels, Math.min(MOST_TICKS, plot.clientWidth / 70)), range: [-0.5, steps.length - 0.5] },
    yaxis: { ...ticks(places.map(asText), height / 20), fixedrange: true, domain: [0, 1 - 16 / height] },
    yaxis2: { domain: [1 - 16 / height, 1], range: [-1, 1], fixedrange: true, visible: false },
  };
}
