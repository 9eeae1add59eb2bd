// One run: its state, figures, checkpoints and log; stopping and resuming it.
import { post } from "./api.js";
import * as format from "./format.js";
import { $, el, explain, figures, fill, placesToRun, setText, table, whileBusy } from "./parts.js";

const dialog = $("#resume-dialog"), form = dialog.querySelector("form"), fields = form.elements;
let run, hasSlurm;

const changed = () => document.dispatchEvent(new Event("runchanged"));

export function setUpRun(options) {
  hasSlurm = options.slurm;
  placesToRun(fields.where, hasSlurm);
  $("#stop").onclick = stop;
  $("#resume").onclick = askToResume;
  form.querySelector("[type=button]").onclick = () => dialog.close();
  fields.where.onchange = () => (fields.ranks.closest("label").hidden = fields.where.value === "slurm");
}

export function showRun(next) {
  const before = run?.name === next.name ? run : null, { state, step, steps, last } = (run = next);
  if (before?.state !== state) setText($("#action-error"), "");
  setText($("#run-name"), run.name);
  setText($("#run-state"), state);
  setText($("#run-owner"), run.owner);
  setText($("#run-error"), run.error);
  $("#run-state").className = `pill ${state}`;
  $("#resume").hidden = Boolean(run.owner);
  $("#resume").classList.toggle("primary", state !== "finished");
  const verb = { running: run.saves ? "Save and stop" : "Stop, unsaved", starting: "Cancel", queued: "Cancel" }[state];
  setText($("#stop"), verb ?? "");
  fill($("#run-figures"), figures({
    "Step": format.count(step) + (steps ? ` of ${format.count(steps)}` : ""),
    "Loss": format.precise(last.loss),
    "Tokens": format.compact(last.tokens),
    "Tokens/s": format.count(last.tokens_per_s),
    "MFU": format.share(last.mfu),
    "Peak memory": format.bytes(last.peak_memory_bytes),
    "Left, at this pace": state === "running" && steps && last.step_s && format.duration((steps - step) * last.step_s),
  }));
  if (JSON.stringify(before?.checkpoints) !== JSON.stringify(run.checkpoints)) showCheckpoints();
  showLog(!before);
}

function showCheckpoints() {
  const rows = run.checkpoints.toReversed().map(({ step, problem, milestone, saved_at, ranks, bytes }) =>
    el("tr", el("td", format.count(step), milestone && el("span.muted.small", " milestone")),
      problem ? el("td.bad.small", { colSpan: 3 }, problem)
        : [el("td", format.moment(saved_at)), el("td.number", ranks), el("td.number", format.bytes(bytes))]));
  fill($("#checkpoints"), el("h2", "Checkpoints"),
    rows.length ? el("div.scroll", table(["Step", "Saved", "Ranks", "Size"], 2, rows)) : el("p.muted", "None yet."));
}

// It follows the end, unless the user has scrolled up.
function showLog(isNew) {
  const log = $("#log"), follows = isNew || log.scrollTop + log.clientHeight > log.scrollHeight - 20;
  setText($("#log-file"), run.log_file ?? "");
  setText(log, run.log || (run.state === "queued" ? "Nothing yet." : "The run's output is not in its folder."));
  if (follows) log.scrollTop = log.scrollHeight;
}

async function stop() {
  const { name, state, saves } = run;
  if (state === "running" && !saves && !confirm("checkpoint.every is 0, so all progress is lost. Stop anyway?")) return;
  $("#stop").disabled = true;
  await post("stop", { name }).catch((error) => setText($("#action-error"), error.message));
  $("#stop").disabled = false;
  changed();
}

function askToResume() {
  const { name, on_slurm, ranks, checkpoints } = run, from = checkpoints.at(-1);
  form.reset();
  explain(form);
  fill(form.querySelector("h2"), from ? `Resume ${name} from step ${format.count(from.step)}` : `Start ${name} again`);
  fields.where.value = on_slurm && hasSlurm ? "slurm" : "local";
  fields.where.onchange();
  fields.ranks.value = ranks;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const request = { name, ...Object.fromEntries(new FormData(form)) };
    try {
      await whileBusy(form.querySelector(".primary"), "Starting…", () => post("resume", request));
      dialog.close();
      changed();
    } catch (error) {
      explain(form, error);
    }
  };
  dialog.showModal();
}
