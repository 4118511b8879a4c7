// The fleet page.
import { card, el, empty, figures, hero, table } from "./dom.js";
import * as format from "./format.js";
import { agentCard, badge, incidentTable, jobTable } from "./listings.js";
import { RANGE, choosing, chosen, pick } from "./location.js";
import { rackCard } from "./racks.js";
import { trafficCards } from "./traffic.js";
import { VERDICTS } from "./verdicts.js";

const FILTERS = ["search", "cluster", "label"];
const UNWATCHED = {
  node: "node with no agent",
  job: "job with no data",
  stale_list: "list is out of date",
};

function headline({ totals }) {
  const withTone = (tone) =>
    Object.entries(totals.verdicts).reduce(
      (sum, [verdict, jobs]) => sum + (VERDICTS[verdict].tone === tone ? jobs : 0),
      0,
    );
  const { held_jobs: held, silent_jobs: silent } = totals;
  if (held) return ["bad", `${format.count(held, "job")} ${held === 1 ? "is" : "are"} being held up`];
  // Without fresh data, the absence of an incident says nothing.
  if (silent) return ["warn", `No recent data from ${format.count(silent, "running job")}`];
  const slowed = withTone("bad");
  if (slowed)
    return ["warn", `${format.whole(slowed)} of ${format.count(totals.jobs, "job")} lost time to a fault`];
  if (withTone("neutral") === totals.jobs) return ["neutral", "The records allow no verdict"];
  return ["good", withTone("warn") ? "No GPU or link is holding up a job" : "No job is being held up"];
}

function summary(fleet) {
  const { totals } = fleet;
  const [tone, title] = headline(fleet);
  const top = Object.entries(VERDICTS)
    .filter(([verdict]) => totals.verdicts[verdict])
    .map(([verdict, { label, tone }]) => badge(tone, `${label} · ${format.whole(totals.verdicts[verdict])}`));
  const numbers = figures([
    ["GPU-hours lost since these jobs began", format.hours(totals.gpu_hours_lost)],
    ["Open incidents", format.whole(totals.open_incidents)],
    ["Running jobs", format.whole(totals.running_jobs)],
    ["Running GPUs", format.whole(totals.running_gpus)],
    [
      "Healthy agents",
      totals.agents
        ? `${format.whole(totals.agents - totals.troubled_agents)} of ${format.whole(totals.agents)}`
        : null,
    ],
  ]);
  return hero({ tone, top, title }, numbers);
}

function noJobs() {
  const step = (text, command) => [el("h3", null, text), el("pre", null, command)];
  return hero(
    {
      tone: "neutral",
      title: "No jobs yet",
      lead: "This page fills in by itself when data reaches this store.",
    },
    step("Score a folder of NCCL logs", "laterank run LOGS/"),
    step("Or try a simulated job with a slow GPU", "laterank demo"),
    step("Print the NCCL settings that a job needs", "laterank env"),
    step("Find out why there is no data", "laterank doctor"),
  );
}

function jobsCard({ jobs, totals }) {
  const title = "Jobs by time lost";
  const clear = el("a", { href: "./" }, "Clear them");
  if (!jobs.length) return card({ title }, empty("No job matches this range and these filters. ", clear));
  const cut = totals.jobs > jobs.length && `The worst ${jobs.length} of ${format.whole(totals.jobs)}. `;
  const all = el("a", choosing({ last: "all", since: "", until: "" }), "Show all");
  const older = totals.jobs_outside_range > 0 && [
    `${format.count(totals.jobs_outside_range, "job")} outside this range. `,
    all,
  ];
  return card({ title, note: (cut || older) && [cut, older] }, jobTable(jobs));
}

function unwatchedCard({ unwatched, totals }) {
  const columns = [
    ["Name", (row) => row.name],
    ["Problem", (row) => badge("warn", UNWATCHED[row.kind])],
    unwatched.some((row) => row.cluster) && ["Cluster", (row) => row.cluster],
    ["Listed", (row) => format.ago(row.listed_since)],
  ];
  const note =
    totals.unwatched > unwatched.length &&
    `The first ${unwatched.length} of ${format.whole(totals.unwatched)}`;
  return card({ title: "Not watched", note }, table(columns, unwatched));
}

export default {
  crumb: () => "",
  sources: (fleet) => ({
    fleet: { query: pick([...RANGE, ...FILTERS]) },
    // Asked for again at once when the incidents change, so that the two agree.
    ...(fleet && {
      nodes: {
        query: pick(["cluster", "label", "group_by"]),
        version: JSON.stringify(fleet.incidents.map(({ id, host }) => `${id} ${host}`).sort()),
      },
    }),
    traffic: { query: pick([...RANGE, ...FILTERS, "rank_by"]) },
  }),
  render({ fleet, nodes, traffic }) {
    const { totals } = fleet;
    const agentNote =
      totals.agents > fleet.agents.length &&
      `The worst ${fleet.agents.length} of ${format.whole(totals.agents)}`;
    const agents = agentCard(fleet.agents, agentNote);
    const isEmpty = !totals.jobs && !totals.jobs_outside_range && !FILTERS.some(chosen);
    const unwatched = totals.unwatched > 0 && unwatchedCard(fleet);
    if (isEmpty) return [noJobs(), rackCard(nodes), unwatched, fleet.agents.length > 0 && agents];
    return [
      // Open incidents ignore the range.
      totals.jobs + totals.held_jobs + totals.silent_jobs > 0 && summary(fleet),
      fleet.incidents.length > 0 && card({ title: "Open incidents" }, incidentTable(fleet.incidents)),
      jobsCard(fleet),
      rackCard(nodes),
      unwatched,
      totals.troubled_agents > 0 && agents,
      totals.jobs > 0 && trafficCards(traffic, totals.job_names),
      totals.troubled_agents === 0 && agents,
    ];
  },
};
