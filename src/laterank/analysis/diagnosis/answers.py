"""Answers each of the diagnosis's questions in words, with its figures."""

from laterank.analysis.baselines.plan import plan_pairs
from laterank.analysis.description import Description, chain_sentences, group_sentences
from laterank.analysis.diagnosis.case import Case
from laterank.analysis.diagnosis.cause import Cause
from laterank.analysis.diagnosis.comparison import split
from laterank.analysis.diagnosis.facts import Transfer
from laterank.analysis.diagnosis.hang_advice import hang_answers
from laterank.analysis.diagnosis.node_health import summarise
from laterank.analysis.diagnosis.result import Answer
from laterank.analysis.diagnosis.transfers import Rating
from laterank.model.incidents import Evidence, SlowTransfer, suspect_name
from laterank.model.wording import counted, duration, figure, listed, moment, size

_KIND, _WHO = "Compute or communication?", "Everyone or someone?"
_LINK, _FAULT = "Which link?", "What is wrong with it?"
# The dashboard leaves this answer out, by its question, because it draws the description itself.
_COURSE = "Since when, and through which GPUs?"
_MAX_DETAILS = 4
_NO_RECORDS = "It has no Inspector records of this time, and only they hold durations."
_UNEVEN = {
    "heavy_stage": "One pipeline stage, in all its replicas. Give it fewer layers.",
    "hot_experts": "The GPUs whose experts get the most tokens. Look at the router's load balancing.",
    "rotating": "Someone else in each step, as with uneven batches or garbage collection.",
}


def _suspects(case: Case) -> str:
    return listed(map(suspect_name, case.cause.suspects), most=3)


def answers(case: Case) -> list[Answer]:
    found = _on_cause(case)
    return found if case.cause.has_stopped else [*found, *_course(case.description)]


def _course(description: Description) -> list[Answer]:
    if not description.onset_at:
        return []
    chain = [f"In turn, {step}" if depth else step for depth, step in chain_sentences(description.chain)]
    details = chain + list(group_sentences(description))
    # Any stage may be the heavy one, so none is left out.
    if len(details) > _MAX_DETAILS and not description.stages:
        shown = _MAX_DETAILS - 1
        details[shown:] = [f"And {len(details) - shown} more, on the job's page of `laterank serve`."]
    return [Answer(question=_COURSE, answer=f"Since {moment(description.onset_at)} UTC.", details=details)]


def _on_cause(case: Case) -> list[Answer]:
    finding = case.cause.finding
    evidence = case.cause.incident.evidence if case.cause.incident else Evidence()
    if finding == "unknown":
        return _unknown(case)
    who = _suspects(case)
    if finding == "other":
        return [Answer(question=_WHO, answer=f"Someone: {who}." if who else "No one is named."), _fault(case)]
    if case.cause.has_stopped:
        return hang_answers(case.cause, _fault(case) if case.health else None)
    if case.cause.is_network:
        details = _slow_transfers(case.cause, evidence)
        kind = Answer(question=_KIND, answer=f"Communication. {_split(case)}", details=details)
        return [kind, _network_extent(case.cause, evidence), _which_link(case), _fault(case)]
    start = "Neither stands out." if finding == "none" else "Compute."
    kind = Answer(question=_KIND, answer=f"{start} {_split(case)}", details=[_bandwidth(case)])
    if finding == "none":
        return [kind, Answer(question=_WHO, answer="Nobody keeps the others waiting for long.")]
    if finding == "uneven_workload":
        return [kind, *_uneven(case, evidence)]
    if finding == "all_gpus_slower":
        everyone = Answer(question=_WHO, answer="Everyone: even the quickest GPUs take longer.")
        return [kind, everyone, _fault(case)]
    return [kind, _late_gpu(case, evidence), _fault(case)]


def _uneven(case: Case, evidence: Evidence) -> list[Answer]:
    who = _UNEVEN.get(evidence.kind or "", "No one GPU: the delay follows the work.")
    fault = "The split of the work."
    if evidence.kind == "checkpoints":
        who = f"Now and then the others wait for {_suspects(case) or 'the same ranks'}, as for a checkpoint."
        fault = "Nothing points to hardware. Write checkpoints in the background, or from all ranks."
    return [Answer(question=_WHO, answer=who), Answer(question=_FAULT, answer=fault)]


def _unknown(case: Case) -> list[Answer]:
    missing = case.attempt.missing or _NO_RECORDS
    reason = missing[0].upper() + missing[1:].rstrip(".")
    kind = Answer(question=_KIND, answer=f"The data cannot say. {reason}.")
    if not (hint := case.hint):
        return [kind]
    node = case.facts.node(hint.host)
    who = f"every process of {node}" if hint.pid is None else f"{node} pid {hint.pid}"
    answer = (
        f"A hint, not a verdict: {who} makes its NCCL calls {duration(hint.late_us / 1e6)} after "
        f"its peers, on average over {counted(hint.calls, 'call')}."
    )
    limit = "Call times show a late CPU or data loader, or a clock that runs ahead, and can miss a slow GPU."
    return [kind, Answer(question=_WHO, answer=answer, details=[limit])]


def _split(case: Case) -> str:
    shares = case.facts.shares
    if not shares:
        return "How its time divides is not known."
    # Prefer the comparison's figures, so that this sentence agrees with the table printed below it.
    time = (case.comparison and case.comparison.now) or split(shares, shares.step_us or 1)
    cycle = f"A cycle takes {duration(time.step_us / 1e6)}" if shares.step_us else "Its time divides into"
    own, transfers, waiting = (part / time.step_us for part in (time.own_us, time.transfer_us, time.wait_us))
    if "missing_ranks" in case.attempt.blind_spots:
        return f"{cycle}: {own:.0%} own time, {1 - own:.0%} transfers and waiting, which missing ranks blur."
    return f"{cycle}: {own:.0%} own time, {transfers:.0%} transfers, {waiting:.0%} waiting."


def _range(rating: Rating) -> str:
    return " to ".join(dict.fromkeys(f"{comm.ratio:.0%}" for comm in (rating.comms[0], rating.comms[-1])))


def _bandwidth(case: Case) -> str:
    if case.ratings:
        rating = case.ratings[0]
        crossing = any(transfer.nnodes > 1 for transfer in case.facts.transfers)
        where = " within hosts" if crossing and not any(comm.crosses for comm in rating.comms) else ""
        rest = " Nothing matches those between hosts." if where else ""
        return f"Transfers{where} reach {_range(rating)} of the bandwidth in {rating.basis}.{rest}"
    if other := case.rating_by_other_hosts:
        return f"Transfers reach {_range(other)} of the baselines of other hosts, which decide no verdict."
    return "No baseline matches its transfers, so a network that was slow from the start would go unseen."


def _slow_transfers(cause: Cause, evidence: Evidence) -> list[str]:
    worst: Transfer | SlowTransfer
    if cause.rating:
        worst, expected = cause.rating.slow[0].transfer, cause.rating.slow[0].expected
        against = f"{figure(expected.busbw_gbs)} GB/s in {cause.basis}"
        against += f", at {expected.nranks} ranks" if expected.nranks != worst.nranks else ""
    elif evidence.slow_transfers:
        worst = min(evidence.slow_transfers, key=lambda each: each.busbw_gbs / each.expected_gbs)
        places = {"siblings": "in communicators like it", "baseline": "in the baselines"}
        where = places.get(worst.against, "earlier in the job")
        against = f"{figure(worst.expected_gbs)} GB/s {where}"
    else:
        return []
    transfer = f"{worst.op} of {size(worst.bytes)} on {worst.nranks} ranks"
    return [f"{transfer}: {figure(worst.busbw_gbs)} GB/s, against {against}."]


def _network_extent(cause: Cause, evidence: Evidence) -> Answer:
    if rating := cause.rating:
        crosses = any(comm.crosses for comm in rating.slow)
        alike = [comm for comm in rating.comms if comm.crosses == crosses]
        place = "between hosts" if crosses else "within a host"
        tally = f"Slow communicators {place}: {sum(comm.slow for comm in alike)} of {len(alike)}."
    else:
        slow = counted(len({slow.comm for slow in evidence.slow_transfers}), "communicator")
        fine = "" if evidence.healthy_comms is None else f", and normal in {evidence.healthy_comms or 'none'}"
        tally = f"Transfers are slow in at least {slow}{fine}."
    if cause.finding == "slow_link":
        return Answer(question=_WHO, answer=f"Someone. {tally}")
    if cause.shared_part:
        return Answer(question=_WHO, answer=f"Everyone who uses that {cause.shared_part.kind}. {tally}")
    if cause.hosts_like_fabric:
        return Answer(question=_WHO, answer=f"One bad host and a slow fabric cannot be told apart. {tally}")
    return Answer(question=_WHO, answer=f"Everyone. {tally}")


def _which_link(case: Case) -> Answer:
    cause = case.cause
    details = []
    nodes = {case.facts.node(host) for host in cause.hosts or case.facts.node_of}
    tested = [pair for pair in case.pair_tests.runs if nodes.intersection(pair.hosts) and pair.expected_gbs]
    if slow := sorted({" + ".join(pair.hosts) for pair in tested if pair.outcome == "slow"}):
        details.append(f"Slow in the imported pairwise tests: {listed(slow, most=3)}.")
    if shared := sorted({case.facts.node(host) for host in cause.hosts_like_fabric}):
        answer = f"That of {listed(shared, 'or', most=4)}, or the fabric. The pairwise tests below decide."
    elif part := cause.shared_part:
        what = "switch" if part.kind == "switch" else "switch for the rail of GPU"
        what = f"The {what} {part.name}" if part.name else "One of the switches named above"
        answer = f"{what}, and no host. Read the errors and rates of its ports, the uplinks first."
    elif cause.finding == "slow_fabric":
        answer = (
            "No one link stands out. Look for a change of switch settings, firmware, placement or traffic."
        )
    elif len(cause.hosts) == 1 or cause.each_at_fault:
        link = "The links between the GPUs" if cause.within_hosts else "The network link"
        link += "s" * (len(cause.hosts) > 1 and not cause.within_hosts)
        answer = f"{link} of {_suspects(case)}."
    elif cause.hosts:
        tests = counted(len(plan_pairs(cause.hosts, sorted(case.facts.node_of))), "pairwise test")
        answer = f"Timings cannot tell {listed(sorted(nodes), most=4)} apart; {tests} can."
    else:
        answer = "The slow communicators share no host."
    return Answer(question=_LINK, answer=answer, details=details)


def _late_gpu(case: Case, evidence: Evidence) -> Answer:
    suspects = case.cause.suspects
    scored = [
        suspect_name(each) + (f", score {each.score:.2f}" if each.score else "") for each in suspects[:2]
    ]
    more = [f"and {len(suspects) - 2} more"] if len(suspects) > 2 else []
    details = []
    if evidence.own_share is not None and evidence.peer_own_share is not None:
        details.append(
            f"It spends {evidence.own_share:.0%} of its time outside NCCL, and its peers "
            f"{evidence.peer_own_share:.0%}."
        )
    return Answer(question=_WHO, answer=f"Someone: {'; '.join(scored + more) or 'a GPU'}.", details=details)


def _fault(case: Case) -> Answer:
    details = summarise(case.health_findings)
    if len(details) > _MAX_DETAILS:
        shown = _MAX_DETAILS - 1
        details[shown:] = [f"And {len(details) - shown} more, in the view node_health."]
    if details:
        answer = "Node health shows:"
    elif reporting := [node for node in case.nodes_in_question if node in case.health]:
        answer = f"Nothing stands out in the node health of {listed(reporting, most=2)}."
    else:
        answer = "No node health was sampled then; `laterank tail` does that."
    if case.cause.finding == "late_cpu":
        answer = f"Look at its data loader, and at what else runs on its CPUs. {answer}"
    return Answer(question=_FAULT, answer=answer, details=details)
