// The dialog that resumes the run in the address. It shows the server's word on where that would start and end.
import { state, update } from "./address.js";
import { ask, post } from "./api.js";
import * as format from "./format.js";
import { $, explain, placesToRun, setText, setValue, whileBusy } from "./parts.js";

const TYPING_MS = 350;
const dialog = $("#resume-dialog"), form = dialog.querySelector("form"), fields = form.elements;
const button = form.querySelector(".primary");
let asked, answer, typing;

const request = () => ({ name: state.run, overrides: state.resume_overrides });
const close = () => update({ resume: "", resume_where: "", resume_ranks: "", resume_overrides: "" });

export function setUpResume(options) {
  placesToRun(fields.where, options.slurm);
  form.oninput = ({ target }) => update({ [`resume_${target.name}`]: target.value });
  form.querySelector("[type=button]").onclick = dialog.oncancel = close;
  form.onsubmit = resume;
}

export function showResume() {
  if (!(state.view === "runs" && state.run && state.resume)) {
    asked = null;
    return dialog.close();
  }
  setText(form.querySelector("h2"), `Resume ${state.run}`);
  const hasSlurm = !fields.where.querySelector(":disabled");
  setValue(fields.where, state.resume_where === "slurm" && hasSlurm ? "slurm" : "local");
  setValue(fields.ranks, state.resume_ranks);
  setValue(fields.overrides, state.resume_overrides);
  fields.ranks.closest("label").hidden = fields.where.value === "slurm";
  if (JSON.stringify(request()) !== asked) {
    if (!asked) explain(form);
    [asked, answer] = [JSON.stringify(request()), null];
    clearTimeout(typing);
    typing = setTimeout(preview, TYPING_MS, request());
  }
  showAnswer();
  if (!dialog.open) dialog.showModal();
}

async function preview(own) {
  const found = await ask("resumption", own).catch((error) => error);
  if (JSON.stringify(own) !== asked) return;
  explain(form, found instanceof Error ? found : null);
  answer = found instanceof Error ? null : found;
  showAnswer();
}

function showAnswer() {
  const { stage, from, to, slurm_ranks } = answer ?? {};
  button.disabled = !answer;
  $("#resumption").textContent = !answer ? "" : `${stage ? `The stage ${stage}` : "It"} ` +
    `${from ? `goes on from step ${format.count(from)}` : "starts afresh"}, until step ${format.count(to)}` +
    (fields.where.value === "slurm" ? `, on ${format.count(slurm_ranks)} ranks.` : ".");
}

async function resume(event) {
  event.preventDefault();
  const own = { ...request(), where: fields.where.value, ranks: state.resume_ranks };
  try {
    await whileBusy(button, "Starting…", () => post("resume", own));
    if (own.name === state.run) close();
  } catch (error) {
    if (own.name === state.run) explain(form, error);
  }
}
