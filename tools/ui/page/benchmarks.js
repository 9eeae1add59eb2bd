// A chart for each benchmark that the runs were scored on. Their keys are eval/TASK/METRIC.
import { state, update } from "./address.js";
import { $, el, fill } from "./parts.js";

const AT_ONCE = 8;  // A group such as MMLU has dozens of tasks, and the others are picked from a list.
const SCORES = { digits: ".4g", mode: "lines+markers" };
const choice = $("#task");

choice.onchange = () => update({ task: choice.value });

export function benchmarkCharts(entries) {
  const keys = entries.flatMap(({ curves }) => Object.keys(curves).filter((key) => key.startsWith("eval/")));
  // A group's name is shorter than those of its tasks.
  const tasks = [...new Set(keys.map((key) => key.split("/")[1]))].sort((a, b) => a.length - b.length);
  const others = tasks.splice(AT_ONCE).sort(), values = ["", ...others];
  if (values.join() !== [...choice.options].map(({ value }) => value).join()) {
    fill(choice, values.map((value) => el("option", { value }, value || `${others.length} more benchmarks…`)));
  }
  choice.hidden = !others.length;
  choice.value = others.includes(state.task) ? state.task : "";
  return [...tasks.sort(), choice.value].filter(Boolean).flatMap((task) => {
    // A perplexity would flatten the other scores of its task, so it has a chart of its own.
    const key = `eval/${task}`, except = [...new Set(keys.filter((each) => each.startsWith(`${key}/`)))]
      .filter((each) => each.includes("perplexity", key.length));
    return [{ key, group: true, except }, ...except.map((each) => ({ key: each }))]
      .map((chart) => ({ ...SCORES, ...chart, title: `Benchmark: ${chart.key.slice("eval/".length)}` }));
  });
}
