// The page's whole state is its address: #plan?KEY=VALUE or #runs/NAME?KEY=VALUE. All that is shown follows from it.
const DEFAULTS = {
  view: "",
  // The plan.
  preset: "llama3.1-8b-128k", model: "", file: "", seq_len: "", ranks: "", hardware: "", data: "", overrides: "",
  name: "", where: "", stage: "", axis: "",
  // The runs.
  run: "", overlay: [], filter: "", log: "", first: "", last: "", statistic: "", relative: "", task: "",
  // The dialog that resumes a run.
  resume: "", resume_where: "", resume_ranks: "", resume_overrides: "",
};
// These keys belong to one run, and go when another is selected.
const OF_A_RUN = { first: "", last: "", resume: "", resume_where: "", resume_ranks: "", resume_overrides: "" };
const listeners = [];

export let state = read();
export const onChange = (listener) => listeners.push(listener);

// Typing replaces the address, and a click that the back button should undo passes `{ remember: true }`.
export function update(changes, { remember = false } = {}) {
  history[remember ? "pushState" : "replaceState"](null, "", linkTo(changes));
  changed();
}

export function linkTo(changes) {
  const leavesRun = "run" in changes && changes.run !== state.run;
  const { view, ...next } = { ...state, ...(leavesRun && OF_A_RUN), ...changes }, query = new URLSearchParams();
  const path = view === "runs" && next.run ? `/${encodeURIComponent(next.run)}` : "";
  for (const [key, value] of Object.entries(next)) {
    if (value !== DEFAULTS[key] && !(key === "run" && path)) [value].flat().forEach((each) => query.append(key, each));
  }
  return `#${view}${path}${query.size ? "?" : ""}${query}`;
}

function read() {
  const [, view = "", name = "", text] = location.hash.match(/^#(plan|runs)(?:\/([^?]*))?(?:\?(.*))?$/) ?? [];
  const query = new URLSearchParams(text), found = {};
  for (const [key, fallback] of Object.entries(DEFAULTS)) {
    found[key] = Array.isArray(fallback) ? query.getAll(key) : (query.get(key) ?? fallback);
  }
  // Unlike decodeURIComponent, this takes a stray % for itself.
  const run = new URLSearchParams(`run=${name.replace(/[&+]/g, encodeURIComponent)}`).get("run");
  return { ...found, view, run: run || found.run };
}

function changed() {
  state = read();
  listeners.forEach((listener) => listener());
}

addEventListener("hashchange", changed);
