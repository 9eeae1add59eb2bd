// The curves of the selected run and of those overlaid on it. Zooming asks the server for those steps in more detail.
import { state, update } from "./address.js";
import { address, get, nextAnswer } from "./api.js";
import { layout, SETTINGS } from "./axes.js";
import { benchmarkCharts } from "./benchmarks.js";
import { showLayers } from "./layers.js";
import { $, asText, css, el, fill, setText, tone } from "./parts.js";
import { isDragging, zoom, zoomTo } from "./zoom.js";

// A `group` has a curve for each key that begins with the chart's, but for those in `except`.
const CHARTS = [
  { key: "loss", title: "Loss", digits: ".4f", logarithmic: true, wide: true },
  { key: "grad_norm", title: "Gradient norm", digits: ".4g", logarithmic: true },
  { key: "tokens_per_s", title: "Tokens/s", digits: ",.0f", ticks: "~s", fromZero: true },
  { key: "mfu", title: "MFU", digits: ".1%", ticks: "~%", fromZero: true, none: "Only on GPUs whose peak is known" },
  { key: "peak_memory_bytes", title: "Peak memory, GiB", digits: ".2f", unit: 2 ** 30, fromZero: true },
  { key: "train_loss", title: "Training loss by source", digits: ".4f", logarithmic: true, group: true },
  { key: "valid_loss", title: "Validation loss by source", digits: ".4f", logarithmic: true, group: true },
  { key: "experts/load", title: "Busiest expert over the mean", digits: ".2f", fromZero: true, optional: true },
  { key: "experts/worst_rank_share", title: "Busiest ep rank's share", digits: ".1%", ticks: "~%", optional: true },
  { key: "experts/dead", title: "Experts without a token", digits: ",d", fromZero: true, optional: true },
  { key: "loss/balance", title: "Balance loss", digits: ".4g", logarithmic: true, optional: true },
  { key: "loss/router_z", title: "Routers' z-loss", digits: ".4g", logarithmic: true, optional: true },
];
const MARKS = [
  { key: "checkpoint", sign: "▲", symbol: "triangle-up", colour: "--good", height: 0.025 },
  { key: "restart", sign: "▼", symbol: "triangle-down", colour: "--warn", height: 0.975 },
  { key: "skipped", sign: "✕", symbol: "x-thin", colour: "--bad", height: 0.92 },
];
const figures = new Map();  // It has the parts of each chart, by its key.
let runs = [], fetched = new Map(), drawn, plotly, rounds = 0;

$("#log-scale").onchange = ({ target }) => update({ log: target.checked ? "1" : "" });
$("#unzoom").onclick = () => zoomTo(null);

// It is large, and the Plan view does without it.
export const loadPlotly = () => (plotly ??= new Promise(function load(onload) {
  const onerror = () => nextAnswer().then(() => load(onload));
  document.head.append(el("script", { src: address("/plotly.js"), onload, onerror }));
}));

export async function showCharts(next) {
  const parts = [$("#curves"), $("#layers")];
  // Until its own are there, a run must not stand above another's curves.
  if (next[0].name !== runs[0]?.name) parts.forEach((part) => part.classList.add("loading"));
  runs = next;
  $("#log-scale").checked = Boolean(state.log);
  const round = ++rounds, entries = await Promise.all(runs.map(curvesOf));
  await loadPlotly();
  if (round !== rounds || isDragging()) return;
  fetched = new Map(entries.map((entry) => [entry.name, entry]));
  const steps = runs[0].checkpoints.map(({ at }) => at), offsets = runs[0].stages.map(({ offset }) => offset);
  const versions = entries.map(({ version }) => version);
  const all = JSON.stringify([versions, steps, offsets, state.log, state.task, css("--text")]);
  if (all !== drawn) draw(entries, { ...entries[0].curves, checkpoint: steps.length ? [steps] : null });
  drawn = all;
  parts[0].classList.remove("loading");
  await showLayers(runs[0]);
  if (round === rounds) parts[1].classList.remove("loading");
}

async function curvesOf({ name, step, changed_at, scored_at }) {
  const version = JSON.stringify([name, step, changed_at, scored_at, zoom()]);
  if (fetched.get(name)?.version === version) return fetched.get(name);
  return { name, version, curves: await get("curves", { name, ...zoom() }) };
}

function draw(entries, marked) {
  const marks = MARKS.filter(({ key }) => marked[key]);
  $("#unzoom").hidden = !zoom();
  fill($("#legend"),
    entries.map(({ name }, at) => el("span", el(at ? "i.line.dashed" : "i.line", { "--tone": tone(at) }), name)),
    entries.some(({ curves }) => curves.valid_loss) && el("span.muted", "○ validation"),
    marks.map(({ key, sign, colour }) =>
      el("span.muted", el("span", { style: `color: var(${colour})` }, sign), ` ${key}`)));
  const ends = entries.flatMap(({ curves }) => [curves.loss, curves.skipped].map((curve) => curve?.[0].at(-1) ?? 1));
  const range = zoom() ? Object.values(zoom()) : [0, 1.01 * Math.max(...ends)];
  const charts = [...CHARTS, ...benchmarkCharts(entries)].map((chart) => [chart, tracesOf(chart, entries)])
    .filter(([chart, traces]) => traces.length || !(chart.group || chart.optional));
  const nodes = charts.map(([chart]) => figureOf(chart).figure), before = [...$("#charts").children];
  if (nodes.length !== before.length || nodes.some((node, at) => node !== before[at])) fill($("#charts"), nodes);
  for (const [chart, traces] of charts) {
    const { plot, note } = figureOf(chart), isNew = !plot.on;
    plot.style.visibility = traces.length ? "" : "hidden";
    setText(note, traces.length ? "" : entries[0].curves.loss ? (chart.none ?? "Not recorded") : "No steps yet");
    if (!traces.length) continue;
    const logOf = chart.logarithmic && state.log && traces.flatMap(({ y }) => y);
    if (chart.key === "loss") traces.push(...marks.map((mark) => marksTrace(mark, marked[mark.key][0])));
    Plotly.react(plot, traces, layout(chart, range, logOf, runs[0].stages), SETTINGS);
    if (!isNew) continue;
    plot.on("plotly_doubleclick", () => zoomTo(null));
    plot.on("plotly_relayout", (change) =>
      [0, 1].some((end) => `xaxis.range[${end}]` in change) && zoomTo(plot.layout.xaxis.range));
  }
}

function figureOf({ key, title, wide }) {
  if (!figures.has(key)) {
    const plot = el("div.plot", { id: `chart-${key}` }), note = el("div.none");
    figures.set(key, { plot, note, figure: el(wide ? "figure.wide" : "figure", el("figcaption", title), plot, note) });
  }
  return figures.get(key);
}

// The first curve is solid and lies lowest. Each later one has shorter dashes, so that equal curves all stay visible.
function tracesOf(chart, entries) {
  const keysOf = (curves) => Object.keys(curves).filter((key) =>
    chart.group ? key.startsWith(`${chart.key}/`) && !chart.except?.includes(key) : key === chart.key);
  const lines = entries.flatMap((entry, index) => keysOf(entry.curves).map((key) => ({ ...entry, index, key })));
  const trace = ([x, y], name, color, more) => ({
    x, y: y.map((value) => value / (chart.unit ?? 1)), name: asText(name), yhoverformat: chart.digits,
    mode: chart.mode ?? (x.length > 1 ? "lines" : "markers"), ...more,
  });
  const traces = lines.map(({ name, curves, key, index }, at) => {
    const label = [(entries.length > 1 || !chart.group) && name, key.slice(chart.key.length + 1)];
    const color = css(`--c${(chart.group ? at : index) % 8}`), period = 4 * lines.length + 4;
    const filled = period * (1 - at / lines.length), dash = at ? `${filled}px,${period - filled}px` : "solid";
    const width = lines.length > 1 ? 2 : 1.4, marker = { color, size: Math.max(4, 9 - 2 * at) };
    return trace(curves[key], label.filter(Boolean).join(": "), color, { line: { color, width, dash }, marker });
  });
  const validated = chart.key === "loss" ? entries.map((entry, index) => ({ ...entry, index })) : [];
  return [...traces, ...validated.filter(({ curves }) => curves.valid_loss).map(({ name, curves, index }) => {
    const marker = { symbol: "circle-open", size: 6 + 3 * index, color: css(`--c${index}`), line: { width: 1.5 } };
    return trace(curves.valid_loss, `${name}, validation`, marker.color, { mode: "markers", marker });
  })];
}

function marksTrace({ key, symbol, colour, height }, steps) {
  const line = { color: css(colour), width: key === "skipped" ? 1.5 : 0 };
  const marker = { symbol, size: 8, color: css(colour), line };
  const hovertemplate = `${key} at %{x:,}<extra></extra>`;
  return { x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", marker, hovertemplate };
}
