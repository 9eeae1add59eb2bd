// The curves of the current run and of those overlaid on it. Zooming asks the server for those steps in more detail.
import { address, get } from "./api.js";
import { showLayers } from "./layers.js";
import { $, asText, css, el, fill, setText, swatch, tone } from "./parts.js";

const CHARTS = [
  { key: "loss", title: "Loss", digits: ".4f", logarithmic: true },
  { key: "grad_norm", title: "Gradient norm", digits: ".4g", logarithmic: true },
  { key: "tokens_per_s", title: "Tokens/s", digits: ",.0f", ticks: "~s", fromZero: true },
  { key: "mfu", title: "MFU", digits: ".1%", ticks: "~%", fromZero: true, none: "Only on GPUs whose peak is known" },
  { key: "peak_memory_bytes", title: "Peak memory, GiB", digits: ".2f", unit: 2 ** 30, fromZero: true },
  { key: "train_loss", title: "Training loss by source", digits: ".4f", logarithmic: true, bySource: true },
  { key: "valid_loss", title: "Validation loss by source", digits: ".4f", logarithmic: true, bySource: true },
  { key: "experts/load", title: "Busiest expert over the mean", digits: ".2f", fromZero: true, optional: true },
  { key: "experts/worst_rank_share", title: "Busiest ep rank's share", digits: ".1%", ticks: "~%", optional: true },
  { key: "experts/dead", title: "Experts without a token", digits: ",d", fromZero: true, optional: true },
];
const MARKS = [
  { key: "checkpoint", sign: "▲", symbol: "triangle-up", colour: "--good", height: 0.025 },
  { key: "restart", sign: "▼", symbol: "triangle-down", colour: "--warn", height: 0.975 },
  { key: "skipped", sign: "✕", symbol: "x-thin", colour: "--bad", height: 0.92 },
];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const SETTINGS = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
let runs = [], fetched = new Map(), zoom = null, drawn, plotly, dragging = false, rounds = 0;

for (const chart of CHARTS) {
  Object.assign(chart, { plot: el("div.plot", { id: `chart-${chart.key}` }), note: el("div.none") });
  $("#charts").append((chart.figure = el("figure", el("figcaption", chart.title), chart.plot, chart.note)));
}
$("#charts").onpointerdown = $("#layer-map").onpointerdown = () => (dragging = true);  // drawing anew would end the drag
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (dragging = false));
$("#log-scale").onchange = () => showCharts(runs);
$("#unzoom").onclick = () => zoomTo(null);
matchMedia("(prefers-color-scheme: dark)").onchange = () => runs.length && showCharts(runs);

// It is large, and the Plan view does without it.
export const loadPlotly = () =>
  (plotly ??= new Promise((onload) => document.head.append(el("script", { src: address("/plotly.js"), onload }))));

export async function showCharts(next) {
  if (next[0].name !== runs[0]?.name) zoom = null;
  runs = next;
  const round = ++rounds, entries = await Promise.all(runs.map(curvesOf));
  await loadPlotly();
  if (round !== rounds || dragging) return;
  fetched = new Map(entries.map((entry) => [entry.name, entry]));
  const steps = runs[0].checkpoints.map(({ step }) => step);
  const all = JSON.stringify([entries.map(({ version }) => version), steps, $("#log-scale").checked, css("--text")]);
  if (all !== drawn) draw(entries, { ...entries[0].curves, checkpoint: steps.length ? [steps] : null });
  drawn = all;
  await showLayers(runs[0], zoom, SETTINGS, { redraw: () => showCharts(runs), zoomTo, isDragging: () => dragging });
}

async function curvesOf({ name, step, changed_at }) {
  const version = JSON.stringify([name, step, changed_at, zoom]);
  if (fetched.get(name)?.version === version) return fetched.get(name);
  return { name, version, curves: await get("curves", { name, ...(zoom && { first: zoom[0], last: zoom[1] }) }) };
}

function zoomTo(range) {
  zoom = range;
  showCharts(runs);
}

function draw(entries, marked) {
  const marks = MARKS.filter(({ key }) => marked[key]);
  $("#unzoom").hidden = !zoom;
  fill($("#legend"),
    entries.map(({ name }, index) => el("span", swatch(tone(index)), name)),
    entries.some(({ curves }) => curves.valid_loss) && el("span.muted", "○ validation"),
    marks.map(({ key, sign, colour }) =>
      el("span.muted", el("span", { style: `color: var(${colour})` }, sign), ` ${key}`)));
  const ends = entries.flatMap(({ curves }) => [curves.loss, curves.skipped].map((curve) => curve?.[0].at(-1) ?? 1));
  const range = zoom ?? [0, 1.01 * Math.max(...ends)];
  for (const chart of CHARTS) {
    const traces = entries.flatMap((entry, index) => tracesOf(chart, entry, index, entries.length > 1)).reverse();
    chart.figure.hidden = (chart.bySource || chart.optional) && !traces.length;
    chart.plot.style.visibility = traces.length ? "" : "hidden";
    setText(chart.note, traces.length ? "" : entries[0].curves.loss ? (chart.none ?? "Not recorded") : "No steps yet");
    if (chart.key === "loss") traces.push(...marks.map((mark) => marksTrace(mark, marked[mark.key][0])));
    if (!chart.figure.hidden && chart.note.hidden) plot(chart, traces, range);
  }
}

function plot(chart, traces, range) {
  const isNew = !chart.plot.on;
  Plotly.react(chart.plot, traces, layout(chart, range), SETTINGS);
  if (!isNew) return;
  chart.plot.on("plotly_doubleclick", () => zoomTo(null));
  chart.plot.on("plotly_relayout", (change) => {
    const ends = [0, 1].map((end) => change[`xaxis.range[${end}]`]);
    if (ends.some(Number.isFinite)) zoomTo([...chart.plot.layout.xaxis.range]);
  });
}

function tracesOf(chart, { name, curves }, index, overlaid) {
  const trace = (key, label, colour, dash) => ({
    x: curves[key][0],
    y: curves[key][1].map((value) => value / (chart.unit ?? 1)),
    name: asText(label),
    mode: curves[key][0].length > 1 ? "lines" : "markers",
    line: { color: colour, width: 1.4, dash },
    yhoverformat: chart.digits,
  });
  const colour = css(`--c${index}`);
  if (chart.bySource) {
    const prefix = `${chart.key}/`;
    return Object.keys(curves).filter((key) => key.startsWith(prefix)).map((key, source) => overlaid
      ? trace(key, `${name}: ${key.slice(prefix.length)}`, colour, DASHES[source % DASHES.length])
      : trace(key, key.slice(prefix.length), css(`--c${source % 8}`)));
  }
  const traces = curves[chart.key] ? [trace(chart.key, name, colour)] : [];
  if (chart.key === "loss" && curves.valid_loss) {
    const marker = { size: 6, color: css("--card"), line: { color: colour, width: 1.5 } };
    traces.push({ ...trace("valid_loss", `${name}, validation`, colour), mode: "markers", marker });
  }
  return traces;
}

function marksTrace({ key, symbol, colour, height }, steps) {
  const line = { color: css(colour), width: key === "skipped" ? 1.5 : 0 };
  const marker = { symbol, size: 8, color: css(colour), line };
  const hovertemplate = `${key} at %{x:,}<extra></extra>`;
  return { x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", marker, hovertemplate };
}

function layout(chart, range) {
  const axis = { gridcolor: css("--line"), zeroline: false, linecolor: css("--line"), ticklabelstandoff: 4 };
  const dtick = range[1] - range[0] < 12 ? 1 : null;  // there are no half steps
  return {
    margin: { l: 48, r: 14, t: 6, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--muted") },
    showlegend: Boolean(chart.bySource),
    legend: { traceorder: "reversed" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") }, namelength: -1 },
    xaxis: { ...axis, range: [...range], dtick, showgrid: false, hoverformat: ",d" },
    yaxis: {
      ...axis,
      fixedrange: true,
      type: chart.logarithmic && $("#log-scale").checked ? "log" : "linear",
      rangemode: chart.fromZero ? "tozero" : "normal",
      tickformat: chart.ticks,
    },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  };
}
