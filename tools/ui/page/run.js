// The selected run: its state, figures and checkpoints, and stopping it. No other run is ever shown in its place.
import { linkTo, state, update } from "./address.js";
import { post } from "./api.js";
import * as format from "./format.js";
import { showLog } from "./log.js";
import { $, el, figures, fill, setText, table } from "./parts.js";
import { showStageRuns } from "./stages.js";

let run = null;

$("#stop").onclick = stop;
$("#resume").onclick = () => askToResume(run.resume.overrides);

export function hideOtherRun() {
  if (run?.name !== state.run) showNone("Loading…");
}

function showNone(text) {
  run = null;
  $("#run").hidden = true;
  $("#no-run").hidden = false;
  fill($("#no-run"), el("h1", state.run), el("p.muted", text));
}

export function showRun(next, runs) {
  if (next instanceof Error) return showNone(`${next.message}. Pick a run from the list.`);
  const before = run, { state: status, step, steps, saved_step, last, recipe } = (run = next);
  $("#run").hidden = false;
  $("#no-run").hidden = true;
  if (before?.state !== status) setText($("#action-error"), "");
  setText($("#run-name"), run.name);
  setText($("#run-state"), status);
  setText($("#run-owner"), run.owner);
  setText($("#run-error"), run.error && (status === "finished" ? "A later start trained nothing: " : "") + run.error);
  $("#run-state").className = `pill ${status}`;
  // A stage is stopped and resumed through its recipe.
  setText($("#recipe"), recipe ? `A stage of ${recipe}` : "");
  $("#recipe").href = linkTo({ run: recipe ?? "" });
  $("#resume").hidden = Boolean(run.owner || recipe);
  $("#resume").classList.toggle("primary", status !== "finished");
  const verb = { running: run.saves ? "Save and stop" : "Stop, unsaved", starting: "Cancel", queued: "Cancel" }[status];
  setText($("#stop"), (!recipe && verb) || "");
  fill($("#run-figures"), figures({
    "Step": format.count(step) + (steps ? ` of ${format.count(steps)}` : ""),
    "Last saved": saved_step ? format.count(saved_step) : saved_step === 0 ? "nothing" : "unknown",
    "Loss": format.precise(last.loss),
    "Tokens": format.compact(last.tokens),
    "Tokens/s": format.count(last.tokens_per_s),
    "MFU": format.share(last.mfu),
    "Peak memory": format.bytes(last.peak_memory_bytes),
    "Left, at this pace": status === "running" && steps && last.step_s && format.duration((steps - step) * last.step_s),
  }));
  showStageRuns($("#run-stages"), run, runs);
  const version = (each) => JSON.stringify([each?.checkpoints, each?.saved_step, each?.owner]);
  if (version(before) !== version(run)) showCheckpoints();
  showLog(run, !before);
}

function showCheckpoints() {
  const { checkpoints, stages, owner, recipe, saved_step } = run, newest = checkpoints.at(-1);
  const row = ({ stage, step, problem, milestone, saved_at, ranks, bytes }) => {
    const key = `${stage && `stages.${stage}.`}checkpoint.rollback_to`;
    const canGoBack = !owner && !recipe && stage === newest.stage && step < newest.step;
    return el("tr",
      el("td", stage && `${stage}, `, format.count(step), milestone && el("span.muted.small", " milestone")),
      problem ? el("td.bad.small", { colSpan: 4 }, problem) : [
        el("td", format.moment(saved_at)), el("td.number", ranks), el("td.number", format.bytes(bytes)),
        el("td.number", canGoBack && el("button.link", { onclick: () => askToResume(`${key}=${step}`) }, "Go back")),
      ]);
  };
  const titles = [stages.length ? "Stage and step" : "Step", "Saved", "Ranks", "Size", ""];
  const none = saved_step === null ? "They lie where this server cannot see them." : "None yet.";
  fill($("#checkpoints"), el("h2", "Checkpoints"),
    newest ? el("div.scroll", table(titles, 2, checkpoints.toReversed().map(row))) : el("p.muted", none));
}

function askToResume(overrides) {
  update({ resume: "1", resume_where: run.resume.where, resume_ranks: run.resume.ranks, resume_overrides: overrides });
}

async function stop() {
  const { name, state: status, saves } = run;
  const losesAll = status === "running" && !saves;
  if (losesAll && !confirm("checkpoint.every is 0, so all progress is lost. Stop anyway?")) return;
  $("#stop").disabled = true;
  await post("stop", { name }).catch((error) => name === state.run && setText($("#action-error"), error.message));
  $("#stop").disabled = false;
  document.dispatchEvent(new Event("runchanged"));
}
