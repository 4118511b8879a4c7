// The header's form, which mirrors the URL.
import { el } from "./dom.js";
import * as format from "./format.js";
import { choose, chosen } from "./location.js";

const form = document.querySelector("#controls");
const { search, label, cluster, last, since, until, refresh } = form.elements;
const localValue = (time) => (Number.isNaN(Date.parse(time)) ? "" : format.stamp(time).replace(" ", "T"));
// The API reads a time without a zone as UTC, where a browser would read it as local.
const zoned = (time) => (/T[\d:.]+$/.test(time) ? `${time}Z` : time);
let shownSpan;

function setChoice(select, value, text) {
  if (![...select.options].some((option) => option.value === value))
    select.append(el("option", { value }, text));
  select.value = value;
}

export function showChoices() {
  const custom = Boolean(chosen("since") || chosen("until"));
  for (const field of [search, label, refresh]) field.value = chosen(field.name);
  setChoice(last, custom ? "custom" : chosen("last"), `Last ${chosen("last")}`);
  for (const field of [since, until])
    Object.assign(field, { hidden: !custom, value: localValue(zoned(chosen(field.name))) });
}

export function showData({ span, clusters = [] }) {
  shownSpan = span;
  const live = span.newest && format.secondsBetween(span.newest, Date.now()) < 60;
  const age = live ? "Data is current" : span.newest && `Newest data ${format.ago(span.newest)}`;
  document.querySelector("#freshness").textContent = age ?? "";
  setChoice(cluster, "", "All clusters");
  for (const name of [...clusters, chosen("cluster")]) setChoice(cluster, name, name);
  cluster.hidden = clusters.length < 2 && !chosen("cluster");
}

export function startControls({ isFleet }) {
  search.hidden = label.hidden = !isFleet;
  // Without a range, the fleet page lists the latest jobs however old they are.
  if (isFleet) last.querySelector('[value=""]').textContent = "Latest jobs";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", ({ target }) => {
    if (!target.reportValidity()) return;
    if (target === since || target === until) choose({ [target.name]: target.value && `${target.value}Z` });
    else if (target !== last) choose({ [target.name]: target.value });
    else if (last.value !== "custom") choose({ last: last.value, since: "", until: "" });
    else
      choose({ last: "", since: `${localValue(shownSpan?.since ?? new Date().toISOString())}Z`, until: "" });
  });
}
