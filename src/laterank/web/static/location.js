// The URL holds everything that a viewer has chosen, so any view can be shared.
import { el } from "./dom.js";

export const RANGE = ["last", "since", "until"];
export const chosen = (key) => new URLSearchParams(location.search).get(key) ?? "";
export const pick = (keys) => Object.fromEntries(keys.map((key) => [key, chosen(key)]));

export function withQuery(path, values) {
  const query = new URLSearchParams(
    Object.entries(values).filter(([, value]) => value != null && value !== ""),
  );
  return query.size ? `${path}?${query}` : path;
}

export const changed = (values) =>
  withQuery(location.pathname, { ...Object.fromEntries(new URLSearchParams(location.search)), ...values });

export function choose(values) {
  history.pushState(null, "", changed(values));
  dispatchEvent(new PopStateEvent("popstate"));
}

export const hostUrl = (host) => withQuery("host", { host, ...pick(RANGE) });
export const hostLink = (host) => el("a", { href: hostUrl(host), title: host }, host);
export const jobLink = ({ job, attempt }) =>
  el("a", { href: withQuery("job", { job, attempt, ...pick(RANGE) }), title: job }, job);
