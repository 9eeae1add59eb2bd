// A run's log. It follows the end unless the user has scrolled up, and stands still while text in it is selected.
import * as format from "./format.js";
import { $, setText } from "./parts.js";

const log = $("#log");

export function showLog({ log: text, log_file, log_at, log_is_old, state, recipe }, isNew) {
  const selection = getSelection(), isOld = Boolean(text) && log_is_old;
  const isHeld = !isNew && !selection.isCollapsed && selection.containsNode(log, true);
  const elsewhere = recipe ? "The log is the recipe's." : "The run's output is not in its folder.";
  const wanted = text || (["queued", "starting"].includes(state) ? "Nothing yet." : elsewhere);
  setText($("#log-file"), log_file ?? "");
  setText($("#log-note"), isHeld && log.textContent !== wanted ? "Held while you select"
    : isOld ? `Of an earlier start, last written ${format.moment(log_at)}` : "");
  log.classList.toggle("muted", isOld || !text);
  if (isHeld) return;
  const follows = isNew || log.scrollTop + log.clientHeight > log.scrollHeight - 20;
  setText(log, wanted);
  if (follows) log.scrollTop = log.scrollHeight;
}
