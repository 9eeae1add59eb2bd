// How a chart's frame looks: its colours, its axes and their labels.
import { asText, css } from "./parts.js";

export const SETTINGS = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const MOST_LABELS = 6;
const DIGITS = [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3]];  // A decade has one of these sets of labels.

export const frame = () => ({
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--muted") },
  hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--text") }, namelength: -1 },
});

// `logOf` has the values of a chart whose scale is logarithmic. A dotted line stands where each of `stages` begins.
export function layout(chart, range, logOf, stages) {
  const axis = { gridcolor: css("--line"), zeroline: false, linecolor: css("--line"), ticklabelstandoff: 4 };
  const dtick = range[1] - range[0] < 12 ? 1 : null;  // There are no half steps.
  const line = { color: css("--muted"), width: 1, dash: "dot" };
  const inView = stages.filter(({ offset }) => range[0] <= offset && offset < range[1]);
  return {
    ...frame(),
    margin: { l: 52, r: 14, t: 6, b: 24 },
    showlegend: Boolean(chart.group),
    legend: innerWidth < 700 ? { orientation: "h", y: -0.2 } : {},
    hovermode: "x unified",
    xaxis: { ...axis, range: [...range], dtick, showgrid: false, hoverformat: ",d" },
    yaxis: {
      ...axis,
      fixedrange: true,
      rangemode: chart.fromZero ? "tozero" : "normal",
      ...(logOf ? { type: "log", ...logTicks(logOf) } : { type: "linear", tickformat: chart.ticks }),
    },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    shapes: inView.filter(({ offset }) => offset)
      .map(({ offset }) => ({ type: "line", x0: offset, x1: offset, yref: "paper", y0: 0, y1: 1, line })),
    annotations: chart.key !== "loss" ? [] : inView.map(({ name, offset }) =>
      ({ text: asText(name), x: offset, xanchor: "left", xshift: 6, yref: "paper", y: 0.92, showarrow: false })),
  };
}

// Plotly labels every digit of a decade, and those labels collide. These are round, and about evenly spaced.
function logTicks(values) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const low = logs.reduce((a, b) => Math.min(a, b), Infinity), high = logs.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!(high - low > 0.5)) return { tickmode: "array", tickvals: evenly(10 ** low, 10 ** high), tickformat: "~g" };
  const decades = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, at) => Math.floor(low) + at);
  const candidates = (digits, every) => decades.filter((power) => power % every === 0)
    .flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`)))
    .filter((value) => low - 0.02 <= Math.log10(value) && Math.log10(value) <= high + 0.02);
  const tickvals = DIGITS.map((digits) => candidates(digits, 1)).find(({ length }) => length <= MOST_LABELS) ??
    candidates([1], Math.ceil((high - low) / (MOST_LABELS - 1)));
  return { tickmode: "array", tickvals, tickformat: "~g" };
}

function evenly(low, high) {
  if (!(high > low)) return Number.isFinite(low) ? [low] : [];
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const gap = power * [1, 2, 5, 10].find((digit) => digit * power >= (high - low) / 4);
  return Array.from({ length: 5 }, (_, at) => (Math.ceil(low / gap) + at) * gap);
}
