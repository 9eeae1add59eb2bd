// Shows the view that the address names.
import { linkTo, onChange, state, update } from "./address.js";
import { get } from "./api.js";
import { $ } from "./parts.js";
import { setUpPlan, showPlan } from "./plan.js";
import { setUpResume, showResume } from "./resume.js";
import { showRuns } from "./runs.js";

async function show() {
  if (!state.view) {
    const { runs } = await get("runs");
    return state.view || update({ view: runs.length ? "runs" : "plan" });
  }
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== state.view;
  for (const link of document.querySelectorAll("nav a")) {
    link.href = linkTo({ view: link.dataset.view });
    link.ariaCurrent = link.dataset.view === state.view;
  }
  state.view === "plan" ? showPlan() : showRuns();
  showResume();
}

const options = await get("options");
$("#folder").textContent = options.folder;
setUpPlan(options);
setUpResume(options);
onChange(show);
show();
