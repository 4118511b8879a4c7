// Builds elements. Text only ever enters the page as text nodes, never as markup.

export function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

export const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false);
export const muted = (...children) => el("span.muted", null, children);
export const code = (text) => el("code", null, text);
/** Text from the command line, where backticks mark commands. */
export const worded = (text) => text?.split("`").map((part, index) => (index % 2 ? code(part) : part));
export const empty = (...children) => el("div.empty", null, children);

export function card({ title, note, aside, width = "" }, ...children) {
  const heading = el("div", null, el("h2", null, title), note ? el("p.note", null, note) : null);
  return el(`section.card.${width}`, { "aria-label": title }, el("div.head", null, heading, aside), children);
}

export function hero({ tone, top, title, lead }, ...children) {
  const parts = [el("div.top", null, top), el("h1", null, title), lead ? el("p.lead", null, lead) : null];
  return el(`section.card.hero.${tone}`, null, parts, children);
}

/** Takes [label, value] pairs, and leaves out those without a value. */
export function figures(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  const figure = ([label, value]) => el("div", null, el("dt", null, label), el("dd", null, value));
  return el("dl.figures", null, known.map(figure));
}

/** Each column is [heading, cell of a row, class]. */
export function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([heading, , kind = ""]) => el(`th.${kind}`, { scope: "col" }, heading));
  const cells = (row) => shown.map(([, cell, kind = ""]) => el(`td.${kind}`, null, cell(row) ?? muted("–")));
  const body = rows.map((row) => el("tr", null, cells(row)));
  return el(
    "div.scroll",
    null,
    el("table", null, el("thead", null, el("tr", null, head)), el("tbody", null, body)),
  );
}

export function meter(share) {
  const fill = el("span");
  fill.style.width = `${100 * Math.min(1, share || 0)}%`;
  return el("span.meter", null, fill);
}

export function select(label, choices, chosen, onChoice) {
  const options = choices.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", { "aria-label": label, change: (event) => onChoice(event.target.value) }, options);
}
