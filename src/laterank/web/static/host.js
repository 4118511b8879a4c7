// The host page.
import { card, code, el, empty, figures, hero, muted, table } from "./dom.js";
import * as format from "./format.js";
import { healthCard } from "./health.js";
import { heatMap, scoreScale } from "./heat.js";
import { agentCard, badge, eventCard, finding, incidentTable, isFault, jobState } from "./listings.js";
import { RANGE, chosen, jobLink, pick, withQuery } from "./location.js";
import { repairCard } from "./repairs.js";
import { VERDICTS } from "./verdicts.js";

const isOpen = (incident) => !incident.resolved_at;
const isJudged = (job) => VERDICTS[job.verdict].tone !== "neutral";
// An incident without a single culprit lists this host as one of several.
const names = (host, incident) => incident.host === host.host || incident.node === host.node;

/** This host's part in the given incidents and jobs, and the incident that decides it. */
function standing(host, incidents, jobs) {
  const faults = incidents.filter(isFault);
  const named = faults.filter((incident) => names(host, incident));
  const incident = named.find(isOpen) ?? faults.find(isOpen) ?? named[0] ?? faults[0];
  if (!incident)
    return jobs.some(isJudged)
      ? { tone: "good", role: "Never a suspect" }
      : { tone: "neutral", role: "Cannot tell" };
  const isCulprit = named.includes(incident);
  const role = `${isCulprit ? "Culprit" : "One of several suspects"} ${isOpen(incident) ? "now" : "before"}`;
  return { tone: isCulprit && isOpen(incident) ? "bad" : "warn", role, incident };
}

function summary(host) {
  const { tone, role, incident: latest } = standing(host, host.incidents, host.jobs);
  const named = host.incidents.filter((incident) => isFault(incident) && names(host, incident));
  const own = named.filter((incident) => incident === latest || (isOpen(incident) && isOpen(latest)));
  const suspects = own.flatMap((incident) => (incident.suspects.length ? incident.suspects : [incident]));
  const [first] = suspects;
  const isOne = suspects.length === 1;
  const place = [
    host.node !== host.host && `node ${host.node}`,
    host.cluster,
    ...Object.entries(host.labels).map((pair) => pair.join("=")),
  ];
  const when = latest?.resolved_at ? `, ${format.ago(latest.resolved_at)}` : "";
  const peaks = host.gpus.map((gpu) => gpu.peak_score).filter((score) => score != null);
  const numbers = figures([
    ["GPU", isOne ? first.gpu : null],
    ["Process", isOne ? first.pid : null],
    ["GPUs at fault", suspects.length > 1 ? suspects.length : null],
    ["Highest score in range", peaks.length ? format.percent(Math.max(...peaks)) : null],
    ["Times the culprit", tone === "neutral" ? null : format.whole(named.length)],
    [
      "GPU-hours lost to it",
      named.length
        ? format.hours(named.reduce((sum, incident) => sum + (incident.gpu_hours_lost ?? 0), 0))
        : null,
    ],
  ]);
  return hero(
    {
      tone,
      top: [badge(tone, role), place.filter(Boolean).join(" · ")],
      title: host.host,
      lead: latest
        ? `In ${latest.job}${when}: ${finding(latest)}`
        : tone === "neutral" &&
          "No job on this host has had a verdict, so nothing is known for or against it.",
    },
    numbers,
  );
}

function gpuCard({ span, gpus }) {
  const heading = { title: "GPUs", note: "Each GPU's score in the jobs that it ran." };
  if (!gpus.length)
    return card(
      heading,
      empty(
        "No scores in this range. They need Inspector records, which ",
        code("laterank env"),
        " turns on.",
      ),
    );
  const short = format.shortener(gpus.map(({ job }) => job));
  const name = ({ job }) => short(job);
  const link = ({ job }) => ({ href: withQuery("job", { job }) });
  const peak = (rows) => Math.max(...rows.map((row) => row.peak_score ?? 0));
  const rows = [...Map.groupBy(gpus, ({ job }) => job).values()].sort((a, b) => peak(b) - peak(a)).flat();
  return card(
    { ...heading, aside: scoreScale() },
    heatMap("Score by GPU and time", span, rows, { name, link }),
  );
}

/** A job's verdict and loss may be another host's doing, so only this host's part is coloured. */
function jobsCard(host) {
  const part = (job) => {
    const own = host.incidents.filter(
      (incident) => incident.job === job.job && incident.attempt === job.attempt,
    );
    const { tone, role, incident } = standing(host, own, [job]);
    return incident ? badge(tone, role) : muted(isJudged(job) ? "Not a suspect" : "Unknown");
  };
  const columns = [
    ["Job", jobLink, "name"],
    ["This host", part],
    ["The job's verdict", (job) => VERDICTS[job.verdict].label],
    ["GPUs", (job) => format.whole(job.gpus), "number"],
    ["Started (UTC)", (job) => format.stamp(job.started_at)],
    ["State", jobState],
  ];
  const key = ({ job, attempt }) => `${job} ${attempt}`;
  return card({ title: "Jobs on this host" }, table(columns, host.jobs, { key }));
}

export default {
  crumb: () => chosen("host"),
  sources: (host) => ({
    host: { query: pick([...RANGE, "host"]) },
    ...(host && { repairs: { query: { node: host.node } } }),
  }),
  render: ({ host, repairs }) => [
    summary(host),
    gpuCard(host),
    card(
      { title: "Incidents" },
      host.incidents.length ? incidentTable(host.incidents) : empty("No incident has named this host."),
    ),
    repairCard(repairs),
    healthCard(host),
    host.jobs.length > 0 && jobsCard(host),
    eventCard(host.events, { showJob: true }),
    host.agents.length > 0 && agentCard(host.agents),
  ],
};
