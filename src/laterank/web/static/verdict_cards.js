// A job's verdict in words: who, why, and what to do next.
import { card, el, empty, figures, hero, select, worded } from "./dom.js";
import * as format from "./format.js";
import {
  badge,
  blames,
  candidates,
  culprits,
  incidentState,
  isSilent,
  jobState,
  verdictBadge,
} from "./listings.js";
import { choose } from "./location.js";
import { VERDICTS } from "./verdicts.js";

// The start of a summary that the headline and the score already say.
const SAID =
  /^((?!At least).* keeps? the job waiting for [\w ]+% of the time\. ?|Transfers (between hosts|through (one of \d+ hosts|[^: ]+)) are slow( throughout)?: )/;
// This answer of the diagnosis puts into words what the other cards draw.
const DRAWN = "Since when, and through which GPUs?";

function headline(attempt) {
  const { verdict, incident, suspects } = attempt;
  const past = incident?.resolved_at != null;
  const who = culprits(incident, suspects);
  const keeps = past ? " kept" : suspects.length > 1 ? " are keeping" : " is keeping";
  const [where, slow] = [who ?? candidates(suspects), past ? " were slow" : " are slow"];
  const headlines = {
    failed: ["The job failed", who && [", starting with ", who]],
    stalled: ["Collectives ", past ? "stopped" : "have stopped", who && [", waiting for ", who]],
    fabric: who ? ["Transfers through ", who, slow] : `Transfers between hosts${slow} throughout`,
    slow_link: [where ? ["Transfers through ", where] : "Some transfers", slow],
    late_rank: [who ?? "A GPU", keeps, " the job waiting"],
    imbalance: "The workload is uneven, and no GPU is at fault",
    healthy: isSilent(attempt) ? "Every GPU kept pace until the data stopped" : "Every GPU keeps pace",
    insufficient_data: "The records allow no verdict",
  };
  return headlines[verdict] ?? VERDICTS[verdict].summary;
}

function attemptChooser({ attempt, attempts }) {
  if (attempts.length < 2) return null;
  const name = (other) =>
    [format.stamp(other.started_at), format.count(other.gpus, "GPU"), VERDICTS[other.verdict].label]
      .filter(Boolean)
      .join(" · ");
  const choices = attempts
    .map((other) => [other.attempt, `Attempt: ${name(other)}`])
    .sort((a, b) => b[1].localeCompare(a[1]));
  return select("Attempt", choices, attempt.attempt, (choice) =>
    choose({ attempt: choice, first_gpu: "", gpu_count: "" }),
  );
}

/** The diagnosis also has baselines and node health, so it can find a fault, or a host, that the judge did not. */
export function combined(attempt, diagnosis) {
  if (diagnosis?.attempt !== attempt.attempt) return attempt;
  const { verdict, summary, suspects, rests_on } = diagnosis;
  const hosts = new Set(suspects.map(({ host }) => host));
  const { host, node, pid, gpu } = hosts.size === 1 ? suspects[0] : {};
  const found = { host, node, pid, gpu, verdict, summary, suspects };
  const order = Object.keys(VERDICTS);
  if (order.indexOf(verdict) < order.indexOf(attempt.verdict))
    return { ...attempt, verdict, suspects, incident: { ...found, rests_on, resolved_at: attempt.ended_at } };
  const narrows =
    verdict === attempt.verdict && diagnosis.finding === "slow_link" && host && !attempt.incident?.host;
  return narrows ? { ...attempt, suspects, incident: { ...attempt.incident, ...found } } : attempt;
}

function stateOf(attempt) {
  const { incident } = attempt;
  if (incident?.rests_on) return `Judged against ${incident.rests_on}`;
  if (!incident) return jobState(attempt);
  const silence = isSilent(attempt) ? ` · ${jobState(attempt)}` : "";
  return `Began ${format.stamp(incident.onset_at)} UTC · ${incidentState(incident)}${silence}`;
}

export function verdictCard(attempt, job, diagnosis) {
  const { incident, verdict, suspects } = attempt;
  const nodes = new Set(suspects.filter(({ host, node }) => node && node !== host).map(({ node }) => node));
  const scoreName =
    verdict !== "late_rank" ? "Share of time lost" : suspects.length > 1 ? "Score of the costliest" : "Score";
  const numbers = figures([
    [scoreName, incident?.score > 0 ? format.cost(incident) : null],
    ["GPU-hours lost", format.hours(attempt.gpu_hours_lost)],
    ["Process", blames(incident) && suspects.length < 2 && incident.gpu ? incident.pid : null],
    ["GPUs", format.whole(attempt.gpus)],
    ["Nodes", format.whole(attempt.nodes || null)],
    ["Coverage", format.percent(attempt.coverage)],
    [
      nodes.size > 1 ? "Their nodes" : "Its node",
      blames(incident) && nodes.size ? [...nodes].join(", ") : null,
    ],
  ]);
  // The diagnosis's notes explain each of them.
  const blind = attempt.blind_spots.map((name) =>
    badge("neutral", `Blind spot: ${name.replaceAll("_", " ")}`),
  );
  const top = [verdictBadge(verdict), blind, stateOf(attempt), attemptChooser(job)];
  // Where all GPUs slow down together, nobody waits, and only the diagnosis sees it.
  if (diagnosis?.finding === "all_gpus_slower")
    return hero({ tone: "warn", top, title: "Every GPU has slowed down", lead: diagnosis.summary }, numbers);
  const tone = verdict === "healthy" && isSilent(attempt) ? "neutral" : VERDICTS[verdict].tone;
  const named = (text, { comm, comm_name: name }) => text.replaceAll(comm, () => name ?? comm);
  const lead = incident
    ? job.description.slow_transfers.reduce(named, incident.summary.replace(SAID, ""))
    : worded(attempt.missing);
  return hero({ tone, top, title: headline(attempt), lead }, numbers);
}

export function answersCard(diagnosis, { incident }) {
  if (!diagnosis?.answers?.length) return null;
  // The card on a job that stopped already lists these.
  const { details: listed = [], missing = [] } = incident?.evidence ?? {};
  const isNew = (detail) => !listed.includes(detail) && !missing.includes(detail);
  const answer = ({ question, answer, details }) => [
    el("h3", null, question),
    el("div", null, worded(answer)),
    details.filter(isNew).map((detail) => el("p.note", null, worded(detail))),
  ];
  const notes = diagnosis.notes.length > 0 && [
    el("h3", null, "Notes"),
    diagnosis.notes.map((note) => el("p.note", null, worded(note))),
  ];
  return card(
    { title: "Diagnosis", width: "half", isStale: diagnosis.isOutdated },
    diagnosis.answers.filter(({ question }) => question !== DRAWN).map(answer),
    notes,
  );
}

export function nextCard(diagnosis) {
  if (!diagnosis) return null;
  if (diagnosis.error) return card({ title: "What to do next" }, empty(diagnosis.error));
  const steps = diagnosis.next_steps.map(({ purpose, commands }) =>
    el(
      "div.step",
      { key: purpose },
      el("span", null, worded(purpose)),
      commands.length > 0 && el("pre", null, commands.join("\n")),
    ),
  );
  return steps.length ? card({ title: "What to do next", isStale: diagnosis.isOutdated }, steps) : null;
}
