// The curves of the current run and of those overlaid on it. Zooming asks the server for those steps in more detail.
import { address, get } from "./api.js";
import { $, el, fill, swatch, tone } from "./parts.js";

const CHARTS = [
  { key: "loss", title: "Loss", digits: ".4f", logarithmic: true },
  { key: "grad_norm", title: "Gradient norm", digits: ".4g", logarithmic: true },
  { key: "tokens_per_s", title: "Tokens/s", digits: ",.0f", ticks: "~s", fromZero: true },
  { key: "mfu", title: "MFU", digits: ".1%", ticks: "~%", fromZero: true, none: "Only on GPUs whose peak is known" },
  { key: "peak_memory_bytes", title: "Peak memory, GiB", digits: ".2f", unit: 2 ** 30, fromZero: true },
  { key: "valid_loss", title: "Validation loss by source", digits: ".4f", logarithmic: true, bySource: true },
];
const MARKS = [
  { key: "checkpoint", sign: "▲", symbol: "triangle-up", colour: "--good", height: 0.025 },
  { key: "restart", sign: "▼", symbol: "triangle-down", colour: "--warn", height: 0.975 },
  { key: "skipped", sign: "✕", symbol: "x-thin", colour: "--bad", height: 0.92 },
];
const SOURCE = "valid_loss/";
let runs = [], fetched = new Map(), zoom = null, drawn, plotly, dragging = false, rounds = 0;

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Plotly reads tags and entities in every label, and `%{…}` in some.
const asText = (name) => name.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

for (const chart of CHARTS) {
  Object.assign(chart, { plot: el("div.plot", { id: `chart-${chart.key}` }), note: el("div.none") });
  $("#charts").append((chart.figure = el("figure", el("figcaption", chart.title), chart.plot, chart.note)));
}
$("#charts").onpointerdown = () => (dragging = true);  // drawing anew would end the drag
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (dragging = false));
$("#log-scale").onchange = () => showCharts(runs);
$("#unzoom").onclick = () => zoomTo(null);
matchMedia("(prefers-color-scheme: dark)").onchange = () => runs.length && showCharts(runs);

export async function showCharts(next) {
  if (next[0].name !== runs[0]?.name) zoom = null;
  runs = next;
  plotly ??= new Promise((onload) => document.head.append(el("script", { src: address("/plotly.js"), onload })));
  const round = ++rounds, entries = await Promise.all(runs.map(curvesOf));
  await plotly;
  if (round !== rounds || dragging) return;
  fetched = new Map(entries.map((entry) => [entry.name, entry]));
  const steps = runs[0].checkpoints.map(({ step }) => step);
  const all = JSON.stringify([entries.map(({ version }) => version), steps, $("#log-scale").checked, css("--text")]);
  if (all !== drawn) draw(entries, { ...entries[0].curves, checkpoint: steps.length ? [steps] : null });
  drawn = all;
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
    marks.map(({ key, sign, colour }) => el("span.muted", el("span", { style: `color: var(${colour})` }, sign), ` ${key}`)));
  const ends = entries.flatMap(({ curves }) => [curves.loss, curves.skipped].map((curve) => curve?.[0].at(-1) ?? 1));
  const range = zoom ?? [0, 1.01 * Math.max(...ends)];
  for (const chart of CHARTS) {
    const traces = entries.flatMap((entry, index) => tracesOf(chart, entry, index, entries.length));
    chart.figure.hidden = chart.bySource && !traces.length;
    fill(chart.note, (entries[0].curves.loss && chart.none) || "No steps yet").hidden = traces.length > 0;
    if (chart.figure.hidden) continue;
    if (chart.key === "loss") traces.push(...marks.map((mark) => marksTrace(mark, marked[mark.key][0])));
    const isNew = !chart.plot.on;
    Plotly.react(chart.plot, traces, layout(chart, range), { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    if (!isNew) continue;
    chart.plot.on("plotly_doubleclick", () => zoomTo(null));
    chart.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change && "xaxis.range[1]" in change) zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
  }
}

function tracesOf(chart, { name, curves }, index, runCount) {
  const trace = (key, label, colour, more) => ({
    x: curves[key][0],
    y: curves[key][1].map((value) => value / (chart.unit ?? 1)),
    name: asText(label),
    mode: curves[key][0].length > 1 ? "lines" : "markers",
    line: { color: colour, width: 1.4 },
    yhoverformat: chart.digits,
    ...more,
  });
  if (chart.bySource) {
    return Object.keys(curves).filter((key) => key.startsWith(SOURCE)).map((key, source) =>
      trace(key, `${runCount > 1 ? `${name}: ` : ""}${key.slice(SOURCE.length)}`, css(`--c${(runCount > 1 ? index : source) % 8}`)))
      .map((each, source) => ({ ...each, line: { ...each.line, dash: runCount > 1 ? ["solid", "dot", "dash"][source % 3] : "solid" } }));
  }
  const colour = css(`--c${index}`), rings = { mode: "markers", marker: { size: 6, color: css("--card"), line: { color: colour, width: 1.5 } } };
  return [
    curves[chart.key] && trace(chart.key, name, colour),
    chart.key === "loss" && curves.valid_loss && trace("valid_loss", `${name}, validation`, colour, rings),
  ].filter(Boolean);
}

function marksTrace({ key, symbol, colour, height }, steps) {
  const marker = { symbol, size: 8, color: css(colour), line: { color: css(colour), width: key === "skipped" ? 1.5 : 0 } };
  return { x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", marker, hovertemplate: `${key} at %{x:,}<extra></extra>` };
}

function layout(chart, range) {
  const axis = { gridcolor: css("--line"), zeroline: false, linecolor: css("--line") };
  return {
    margin: { l: 44, r: 8, t: 6, b: 22 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--muted") },
    showlegend: Boolean(chart.bySource),
    legend: { x: 1, y: 1, xanchor: "right", bgcolor: "rgba(0,0,0,0)" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") }, namelength: -1 },
    xaxis: { ...axis, range: [...range], showgrid: false, hoverformat: ",d", spikethickness: 1, spikecolor: css("--muted") },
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
