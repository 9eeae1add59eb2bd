// Shows the view that the address names: #plan, #runs or #runs/NAME.
import { get } from "./api.js";
import { $ } from "./parts.js";
import { setUpPlan, showPlan } from "./plan.js";
import { setUpRun } from "./run.js";
import { showRuns } from "./runs.js";

function route() {
  const [, view = "plan", name] = location.hash.match(/^#(plan|runs)(?:\/(.*))?$/) ?? [];
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}`;
  view === "plan" ? showPlan() : showRuns(name && decodeURIComponent(name));
}

const options = await get("options");
$("#folder").textContent = options.folder;
setUpPlan(options);
setUpRun(options);
if (!location.hash && (await get("runs")).runs.length) history.replaceState(null, "", "#runs");
addEventListener("hashchange", route);
route();
