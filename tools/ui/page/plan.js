// The Plan view. It asks for the plan of the form in the address, and launches or downloads only what it shows.
import { state, update } from "./address.js";
import { ask, post } from "./api.js";
import { showEstimate } from "./estimate.js";
import * as format from "./format.js";
import { showLayouts } from "./layouts.js";
import { $, el, explain, fill, placesToRun, setText, setValue, whileBusy } from "./parts.js";
import { showPicture } from "./picture.js";
import { showStagePlans } from "./stages.js";

const FIELDS = ["preset", "model", "file", "seq_len", "ranks", "hardware", "data", "overrides", "name"];
const ON_LEAVING = ["model", "file"];  // A hub id that is half typed must not be looked up.
const TYPING_MS = 350;
const form = $("#choices"), fields = form.elements;
let hasSlurm, typing, asked, isLaunching = false;
let shown = null;  // It has the `choices` and the server's `plan` of them, and is null once the form differs.

const choices = () => Object.fromEntries(FIELDS.map((name) => [name, state[name]]));

export function setUpPlan(options) {
  hasSlurm = options.slurm;
  const presets = options.presets.toSorted((a, b) => a.parameters - b.parameters);
  const option = (value, text) => el("option", { value }, text);
  const preset = ({ name, parameters }) => option(name, `${name} (${format.compact(parameters)})`);
  fill(fields.preset,
    el("optgroup", { label: "Your own" }, option("hf", "A Hugging Face model"), option("yaml", "A YAML file")),
    el("optgroup", { label: "Ready jobs" }, presets.filter(({ is_job }) => is_job).map(preset)),
    el("optgroup", { label: "Models" }, presets.filter(({ is_job }) => !is_job).map(preset)));
  fill(fields.hardware, option("", "Default"), options.hardware.map(({ name, gib }) =>
    option(name, gib ? `${name.toUpperCase()}, ${Math.round(gib)} GiB` : "This machine's CPU")));
  placesToRun(fields.where, hasSlurm);
  const take = ({ target }) => update({ [target.name]: target.value });
  form.oninput = (event) => (ON_LEAVING.includes(event.target.name) ? showButtons() : take(event));
  for (const name of ON_LEAVING) fields[name].onchange = take;
  form.onsubmit = (event) => event.preventDefault();
  $("#launch").onclick = launch;
  $("#download").onclick = download;
}

export function showPlan() {
  for (const name of FIELDS) setValue(fields[name], state[name]);
  fields.model.closest("label").hidden = state.preset !== "hf";
  fields.file.closest("label").hidden = state.preset !== "yaml";
  const wanted = JSON.stringify(choices());
  if (wanted !== asked) {
    [asked, shown] = [wanted, null];
    $("#plans").classList.add("stale");
    clearTimeout(typing);
    typing = setTimeout(plan, TYPING_MS);
  }
  shown ? showAnswer() : showButtons();
}

async function plan() {
  const own = choices(), answer = await ask("plan", { choices: own }).catch((error) => error);
  if (JSON.stringify(own) !== asked) return;
  const failed = answer instanceof Error;
  explain(form, failed ? answer : null);
  $("#plans").hidden = failed;
  $("#no-plan").hidden = !failed;
  if (failed) return showDefaults(() => "", "");
  shown = { choices: own, plan: answer };
  $("#plans").classList.remove("stale");
  showAnswer();
}

function showAnswer() {
  const { plan } = shown, stage = plan.stages.find(({ name }) => name === state.stage) ?? plan.stages[0];
  showDefaults((text) => (new Set(plan.stages.map(text)).size > 1 ? "by stage" : text(stage)), plan.name);
  fields.where.value = state.where || (hasSlurm && stage.device !== "cpu" ? "slurm" : "local");
  setText($("#ranks-label"), stage.device === "cpu" ? "Ranks" : "GPUs");
  showStagePlans($("#stage-plans"), plan, stage);
  showEstimate($("#estimate"), stage, plan.notes);
  showLayouts($("#layouts"), shown, stage);
  $("#picture").hidden = !stage.picture;
  if (stage.picture) showPicture($("#picture"), stage.picture);
  setText($("#yaml pre"), plan.yaml ?? "");
  $("#yaml").hidden = !plan.yaml;
  showButtons();
}

// An empty field shows the config's own value, which `own` takes from the stages.
function showDefaults(own, name) {
  fields.seq_len.placeholder = own(({ seq_len }) => format.length(seq_len));
  fields.ranks.placeholder = own(({ ranks }) => `${ranks}`);
  fields.data.placeholder = own(({ data }) => data) || "Paths or globs";
  fields.name.placeholder = name;
  const machine = !state.hardware && own(({ machine }) => machine.replace(/^[\w-]+$/, (word) => word.toUpperCase()));
  fields.hardware[0].text = machine ? `Default: ${machine}` : "Default";
}

function showButtons() {
  const isCurrent = shown && ON_LEAVING.every((name) => fields[name].value === state[name]);
  const canRun = ({ fits, obstacle }) => fits && !(obstacle && fields.where.value === "slurm");
  $("#download").disabled = !(isCurrent && shown.plan.yaml);
  $("#launch").disabled = isLaunching || !(isCurrent && shown.plan.stages.every(canRun));
}

function download() {
  const { yaml, name } = shown.plan, href = URL.createObjectURL(new Blob([yaml], { type: "application/yaml" }));
  el("a", { href, download: `${name.split("/").pop()}.yaml` }).click();
  URL.revokeObjectURL(href);
}

async function launch() {
  const request = { choices: shown.choices, digest: shown.plan.digest, where: fields.where.value };
  isLaunching = true;
  explain(form);
  try {
    const busy = request.where === "slurm" ? "Submitting…" : "Launching…";
    const { name } = await whileBusy($("#launch"), busy, () => post("launch", request));
    update({ view: "runs", run: name }, { remember: true });
  } catch (error) {
    if (error.field === "digest") await plan();
    explain(form, error);
  }
  isLaunching = false;
  showButtons();
}
