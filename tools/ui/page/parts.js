// Small pieces of the page. Strings become text nodes, never markup.
export const $ = (selector) => document.querySelector(selector);

// `el("td.number", {title: "…"}, "text", child)`. Properties that begin with `--` are CSS variables.
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else node[name] = value;
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Left alone if it is the same, so that a selection survives.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

// Assigning even the same text could move the caret.
export function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

export const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Plotly reads tags and entities in every label, and `%{…}` in some.
export const asText = (name) => name.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

export const tone = (index) => `var(--c${index % 8})`;
export const swatch = (colour) => el("i.swatch", { "--tone": colour });
export const percent = (share) => `${100 * share}%`;
export const figures = (pairs) =>
  Object.entries(pairs).map(([name, value]) => value && el("div", el("dt", name), el("dd", value)));

// A bar on which ranges [start, stop) of a whole are filled.
export const share = (spans, whole) =>
  el("div.share", spans.map(([start, stop]) =>
    el("i", { style: `left: ${percent(start / whole)}; width: ${percent((stop - start) / whole)}` })));

export const table = (titles, firstNumber, rows) =>
  el("table", el("thead", el("tr", titles.map((title, i) => el(i < firstNumber ? "th" : "th.number", title)))),
    el("tbody", rows));

export function placesToRun(select, hasSlurm) {
  const slurm = el("option", { value: "slurm", disabled: !hasSlurm }, hasSlurm ? "Slurm" : "Slurm (no sbatch here)");
  fill(select, el("option", { value: "local" }, "This machine"), slurm);
}

// Shows an error under the field that it names, else at the form's end. Without an error, it clears the form.
export function explain(form, error) {
  form.querySelectorAll(".problem").forEach((note) => note.remove());
  for (const field of form.elements) field.ariaInvalid = field.name === error?.field;
  if (!error) return;
  const note = el("p.problem", { role: "alert" }, error.message);
  const label = form.elements[error.field]?.closest("label");
  label ? label.after(note) : form.append(note);
}

export async function whileBusy(button, text, action) {
  const before = button.textContent;
  Object.assign(button, { disabled: true, textContent: text });
  try {
    return await action();
  } finally {
    Object.assign(button, { disabled: false, textContent: before });
  }
}
