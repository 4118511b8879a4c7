"""The `slow_link` and `fabric` verdicts: one incident for each fault that explains some slow transfers."""

from functools import cached_property

import msgspec
import numpy as np

from laterank.model.incidents import Evidence, SlowTransfer, Suspect
from laterank.model.wording import cost_range
from laterank.stream.columns import Array, length, nan_as_zero, take
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.constants import (
    LATENESS_EXPLAINS_SHARE,
    LEAST_COVERAGE,
    LINK_COST_PART,
    MOST_LISTED_TRANSFERS,
    PATH_IDLE_SAMPLES,
)
from laterank.stream.judge.detector import Detector, Event, WindowClosed
from laterank.stream.judge.incident_tracker import MOST_SUSPECTS, Finding
from laterank.stream.judge.link_faults import Group, LinkFault, locate
from laterank.stream.judge.paths import Paths
from laterank.stream.stage_options import StageOptions


class _OpenLink(msgspec.Struct):
    # The GPUs of its slow groups. Empty for an incident of an earlier release, which had one for all links.
    gpus: list[int] = []
    # How long a step took before the onset, or 0 if the job has no such past.
    good_step_us: float = 0


class Links(Detector):
    paths: Paths = msgspec.field(default_factory=Paths)
    open: dict[str, _OpenLink] = msgspec.field(default_factory=dict)

    def review(self, attempt: AttemptState, event: Event, options: StageOptions) -> None:
        if not isinstance(event, WindowClosed):
            return
        self.paths.skip(attempt.scorer.skipped_us)
        if not length(event.fastest):
            return
        scorer, incidents, moment = attempt.scorer, attempt.incidents, attempt.moment(attempt.closed_us)
        is_scored = scorer.coverage().mean() >= LEAST_COVERAGE * attempt.layout.sample
        sees_all = is_scored and scorer.live(moment.now_us, options).all()
        nobody_late = sees_all and scorer.latest_excess() < options.page_score / 2
        if not self.paths.observe(attempt.layout, event.fastest, bool(nobody_late), moment.now_us):
            return
        self.open = {
            cause: self.open.get(cause, _OpenLink())
            for cause, incident in incidents.active.items()
            if incident.verdict in ("slow_link", "fabric")
        }
        transfers, unseen = _Transfers(attempt, self.paths, options), dict(self.open)
        attempt.transfers_slow = bool(transfers.slowing.any())
        patience_us = scorer.resolve_after_us(options)
        for fault, rows in transfers.faults():
            gpus = sorted(fault.suspects or {gpu for group in fault.groups for gpu in group.gpus})
            alike = [
                cause for cause, link in self.open.items() if not link.gpus or set(link.gpus) & set(gpus)
            ]
            if cause := next((cause for cause in alike if cause in unseen), None):
                link, onset_us = unseen.pop(cause), incidents.active[cause].onset_us
                link.gpus = gpus
                finding = transfers.finding(fault, rows, onset_us, link.good_step_us)
                if incidents.follow(cause, finding.score, True, moment, patience_us):
                    incidents.refresh(cause, finding, moment)
            elif (onset_us := transfers.proven_onset_us(rows)) >= 0:
                named = attempt.layout.gpus[gpus[0]]
                medium = "network" if fault.groups[0].between_hosts else "nvlink"
                cause = f"{medium}/{named.place.host}/{named.place.pid}/{named.slot}/{onset_us}"
                link = self.open[cause] = _OpenLink(gpus, transfers.good_step_us(rows, onset_us))
                incidents.open(cause, transfers.finding(fault, rows, onset_us, link.good_step_us), moment)
        for cause in unseen:
            incidents.follow(cause, incidents.active[cause].score, False, moment, patience_us)
        # Until an incident is open, lanes may only seem slow because a GPU is late.
        certain = transfers.slowing & ((transfers.rated["sender"] < 0) | bool(self.open))
        attempt.slow_transfer_share = transfers.most_cost(np.flatnonzero(certain))


class _Transfers:
    """The paths in use after one window, each rated against its expected bandwidth. `rows` index `rated`."""

    def __init__(self, attempt: AttemptState, paths: Paths, options: StageOptions) -> None:
        self._layout, self._scorer, self._now_us = attempt.layout, attempt.scorer, attempt.closed_us
        self._paths, self._options, self._incidents = paths, options, attempt.incidents
        self._sample_us = max(self._scorer.step_us, options.window_us)
        since_us = self._now_us - PATH_IDLE_SAMPLES * self._sample_us
        self.rated = paths.rated(since_us, self._scorer.span_samples, options.slow_transfer_ratio)
        self.slowing = self.rated["slowing"].copy()
        for row in np.flatnonzero(self.slowing & (self.rated["sender"] >= 0)).tolist():
            self.slowing[row] = self._has_own_duration(row)

    def _since_us(self, onset_us: int) -> int:
        return self._incidents.running_us(onset_us, self._now_us)

    def _has_own_duration(self, row: int) -> bool:
        """Lanes that are launched together share a duration, which then holds waiting for a third rank.

        That is so in an all-to-all, and in an interleaved pipeline, whose last stage sends to its first.
        Such a lane can show that its links are good, but not that they are slow.
        """
        series = self._layout.series[self.rated["series"][row]]
        pairs = self._layout.lanes.get(series.comm, set())
        return pairs is not None and not (series.nranks > 2 and (series.nranks - 1, 0) in pairs)

    @cached_property
    def _groups(self) -> list[Group[int]]:
        ends = zip(self.rated["path"].tolist(), self.rated["between_hosts"].tolist(), strict=True)
        return [Group(frozenset(self._paths.gpus(self._layout, path)), crosses) for path, crosses in ends]

    def faults(self) -> list[tuple[LinkFault[int], Array]]:
        """Each fault that costs enough to report, with the rows that prove it, the slowest first."""
        rated = self.rated
        proof = np.flatnonzero(rated["slow"] & self.slowing)
        if not len(proof):
            return []
        proof = proof[np.argsort(rated["speed"][proof] / rated["expected"][proof], kind="stable")]
        # A path that has only begun to be slow, or has not been used since the onset, counts on neither side.
        healthy = rated["healthy"] & (rated["seen_us"] > rated["onset_us"][proof].max())
        slow, fast = ([self._groups[row] for row in rows] for rows in (proof, np.flatnonzero(healthy)))
        found = []
        for fault in locate(slow, fast, self._layout.host.tolist().__getitem__):
            groups = set(fault.groups)
            rows = proof[[self._groups[row] in groups for row in proof]]
            if len(rows) and self.most_cost(rows) >= self._options.page_score * LINK_COST_PART:
                found.append((fault, rows))
        return found

    def most_cost(self, rows: Array) -> float:
        """The share of wall time that the worst-hit GPU spends on the slowness, were none of it hidden."""
        if not len(rows):
            return 0.0
        # Paths that prove nothing, or not yet, still add to the cost of a fault that others have proved.
        gpus = frozenset().union(*(self._groups[row].gpus for row in rows))
        unproved = np.flatnonzero(self.rated["slowing"] & ~(self.rated["slow"] & self.slowing))
        rows = np.union1d(rows, unproved[[bool(self._groups[row].gpus & gpus) for row in unproved]])
        rated, by_gpu = take(self.rated, rows), np.zeros(len(self._layout.gpus))
        shares = rated["ops_per_us"] * rated["bytes"] * (1 / rated["speed"] - 1 / rated["expected"])
        for row, share in zip(rows.tolist(), shares.tolist(), strict=True):
            by_gpu[list(self._groups[row].gpus)] += share
        return min(float(by_gpu.max()), 1.0)

    def _may_be_waiting(self, rows: Array, onset_us: int) -> bool:
        """Whether the shortest times may have grown because they hold waiting for a late GPU."""
        scorer = self._scorer
        lateness = float(nan_as_zero(scorer.gpus["score"]).max())
        page_score = self._options.page_score
        lengthening = self._lengthening(onset_us, self.good_step_us(rows, onset_us))
        if (self.rated["sender"][rows] >= 0).all():
            # A lane's two ends in one window may be of different transfers, so the steps must bear it out.
            return (lengthening or 0) < max(page_score, lateness / LATENESS_EXPLAINS_SHARE)
        # So must they in a job whose waiting could not be explained, or that has a past and loses records.
        is_unsure = scorer.undecided or (scorer.losses.of_collectives() and lengthening is not None)
        if is_unsure and (lengthening or 0) < page_score:
            return True
        # A collective's shortest time holds waiting if the late GPU's own record was lost.
        lateness = max(lateness, scorer.latest_excess())
        return scorer.losses.of_collectives() and lateness >= self.most_cost(rows)

    def good_step_us(self, rows: Array, onset_us: int) -> float:
        """How long a step took before the onset, or 0 if the transfers were never faster."""
        before_us = self._scorer.periods_us(self._since_us(onset_us) + self._options.window_us)[0]
        return before_us if self.rated["by_past"][rows].any() else 0

    def _lengthening(self, onset_us: int, good_step_us: float) -> float | None:
        step_us = self._scorer.periods_us(self._since_us(onset_us))[1]
        return max(1 - good_step_us / step_us, 0) if good_step_us and step_us else None

    def proven_onset_us(self, rows: Array) -> int:
        """When the transfers became slow, or -1 if that is not yet certain."""
        rated, scorer = take(self.rated, rows), self._scorer
        gpu = self._layout.of_series["gpu"][rated["series"][0]]
        # Transfers are slow in a job's first step, which hosts with other clocks may seem to have finished.
        if not rated["by_past"].any() and scorer.is_early(self._layout, gpu):
            return -1
        onset_us = int(rated["onset_us"].min())
        if self._may_be_waiting(rows, onset_us):
            return -1
        # Hosts whose clocks are ahead show the same moment later. Wait for them, unless all have shown it.
        shown = {self._layout.host[gpu] for row in rows for gpu in self._groups[row].gpus}
        throughout = len(shown) > self._layout.host.max() and not scorer.losses.are_many()
        throughout |= self.rated["slow"][self.rated["between_hosts"]].all()
        samples = scorer.span_samples + (0 if throughout else scorer.skewed_windows())
        return onset_us if self._since_us(onset_us) >= samples * self._sample_us else -1

    def finding(self, fault: LinkFault[int], rows: Array, onset_us: int, good_step_us: float) -> Finding:
        layout, listed = self._layout, [self._slow_transfer(row) for row in rows[:MOST_LISTED_TRANSFERS]]
        # Transfers may hide behind computation, so only the steps' lengthening tells what they really cost.
        low, high = 0.0, self.most_cost(rows)
        if (lengthening := self._lengthening(onset_us, good_step_us)) is not None:
            low = high = min(lengthening, high)
        score, worst = (low + high) / 2, listed[0]
        gpus = sorted(fault.suspects)
        hosts = {layout.gpus[gpu].place.host: layout.gpus[gpu].place for gpu in gpus}
        suspects = [layout.suspect(gpu, score) for gpu in gpus]
        # Several GPUs of one host share the suspicion, as they may share a NIC.
        if len(hosts) < len(gpus) and (len(hosts) == 1 or len(gpus) > MOST_SUSPECTS):
            suspects = [Suspect(host=host, node=place.node, score=score) for host, place in hosts.items()]
        if fault.verdict == "fabric":
            what = "between hosts are slow throughout"
        else:
            where = suspects[0].host if len(hosts) == 1 else f"one of {len(hosts)} hosts"
            what = f"through {where} are slow"
        comm = layout.series[self.rated["series"][rows[0]]].comm_name or worst.comm
        return Finding(
            verdict=fault.verdict,
            summary=f"Transfers {what}: {worst.op} in {comm} runs at {worst.busbw_gbs:.3g} GB/s "
            f"instead of {worst.expected_gbs:.3g}, which costs {cost_range(low, high)} of the time.",
            evidence=Evidence(
                step_us=round(self._scorer.step_us), slow_transfers=listed, healthy_comms=fault.healthy
            ),
            score=score,
            score_low=low,
            score_high=high,
            onset_us=onset_us,
            suspects=suspects,
            place=layout.gpus[gpus[0]].place if len(hosts) == 1 else None,
            names_gpu=len(gpus) == 1,
        )

    def _slow_transfer(self, row: int) -> SlowTransfer:
        layout, rated = self._layout, {name: column[row].item() for name, column in self.rated.items()}
        series, to_gbs = (
            layout.series[rated["series"]],
            layout.of_series["bus_factor"][rated["series"]] / 1000,
        )
        return SlowTransfer(
            comm=series.comm,
            op=series.op if rated["sender"] < 0 else "Send",
            bytes=rated["bytes"],
            nranks=series.nranks,
            hosts=sorted({layout.gpus[gpu].place.host for gpu in self._groups[row].gpus})[:MOST_SUSPECTS],
            busbw_gbs=round(rated["speed"] * to_gbs, 3),
            expected_gbs=round(rated["expected"] * to_gbs, 3),
            against="past" if rated["by_past"] else "siblings",
        )
