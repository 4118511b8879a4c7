"""One attempt of a job: takes its windows in order, and shows each event to the detectors."""

import json
from collections.abc import Sequence

import msgspec
import numpy as np

from laterank.formats.limits import MAX_COMMS_PER_GPU
from laterank.stream.columns import Array, Columns, nan_as_zero, no_ints, take
from laterank.stream.job_facts import Place, Series
from laterank.stream.judge.attempt_state import AttemptState
from laterank.stream.judge.blind_spots import find_blind_spots
from laterank.stream.judge.closed_attempts import Roster
from laterank.stream.judge.detector import Event, RecordsArrived, WindowClosed
from laterank.stream.judge.detector_list import Detectors
from laterank.stream.judge.imbalance import Imbalance
from laterank.stream.judge.life import restored
from laterank.stream.judge.paths import Paths
from laterank.stream.stage_options import StageOptions


def common_labels(places: Sequence[Place]) -> tuple[str | None, str]:
    """The cluster, and the labels on which all places agree: the job's own, such as its user."""
    clusters = {place.cluster for place in places}
    labels = [json.loads(text or "{}").items() for text in {place.labels for place in places}]
    shared = dict(set.intersection(*map(set, labels))) if labels else {}
    return clusters.pop() if len(clusters) == 1 else None, json.dumps(shared, sort_keys=True)


class Attempt(AttemptState):
    detectors: Detectors = msgspec.field(default_factory=Detectors)
    # Where state formats 1 and 2 keep the detectors' state.
    imbalance: Imbalance | None = None
    paths: Paths | None = None

    def __post_init__(self) -> None:
        if self.imbalance and self.paths:
            self.detectors.imbalance, self.detectors.links.paths = self.imbalance, self.paths
            self.imbalance = self.paths = None
            self.life = restored(self.incidents)

    def review(self, event: Event, options: StageOptions) -> None:
        for detector in msgspec.structs.astuple(self.detectors):
            detector.review(self, event, options)

    def judge(
        self,
        rows: Columns,
        fastest: Columns,
        window_end_us: int,
        siblings: Sequence[AttemptState],
        options: StageOptions,
    ) -> None:
        self.review(RecordsArrived(int(rows["first_us"].min()), window_end_us), options)
        sampled = self.observe(rows, fastest, window_end_us, options)
        self.conclude(find_blind_spots(self, siblings, options), options)
        self.review(WindowClosed(rows, fastest, sampled), options)

    def roster(self) -> Roster:
        layout = self.layout
        records = np.bincount(layout.of_series["gpu"], self.activity.series["ops"]).astype(np.int64)
        quiet = self.liveness.fell_silent(layout)
        return Roster(
            layout.members.keys(),
            {process: int(records[gpus].sum()) for process, gpus in layout.processes.items()},
            {layout.gpus[gpu].process for gpu in np.flatnonzero(quiet)},
            layout.unseen_ranks > 0,
            self.started_us,
        )

    def ended_series(self, options: StageOptions) -> Array:
        """The series to forget, once a GPU is in too many communicators. Every one slows each window."""
        layout = self.layout
        if layout.most_comms <= MAX_COMMS_PER_GPU:
            return no_ints()
        comm = layout.of_series["comm"]
        first_us, last_us = self.liveness.comm_spans_us(layout)
        idle_us = self.closed_us - options.window_us - last_us
        # The other ranks' records may still come from a host whose clock is ahead.
        lacks_ranks = np.array([size > len(layout.members[name]) for name, size in layout.sizes.items()])
        ended = idle_us > np.maximum(last_us - first_us, lacks_ranks * options.max_skew_s * 1e6)
        # A GPU's first series gives it its number.
        ended[comm[np.unique(layout.of_series["gpu"], return_index=True)[1]]] = False
        ended[comm[self.scorer.steps.counter]] = False
        return np.flatnonzero(ended[comm])

    def forget(self, numbers: Array) -> list[Series]:
        """Drops all the series of some communicators, and returns them. The others' numbers change."""
        layout, kept = self.layout, np.ones(len(self.layout.series), bool)
        kept[numbers] = False
        forgotten = [layout.series[number] for number in numbers.tolist()]
        self.activity.series, self.liveness.series = (
            take(each.series, kept) for each in (self.activity, self.liveness)
        )
        self.scorer.steps.keep(kept, np.unique(layout.of_series["channel"][kept]))
        self.detectors.links.paths.keep(kept)
        layout.keep(kept)
        return forgotten

    def absorb(self, part: "Attempt", offset: int) -> None:
        """Takes over another attempt, whose GPUs are numbered from `offset` on and scored afresh."""
        self.layout.series += part.layout.series
        self.layout.lanes |= part.layout.lanes
        self.parts += [part.id, *part.parts]
        self.records += part.records
        self.late_records += part.late_records
        self.started_us = min(self.started_us, part.started_us)
        self.incidents.reached(part.incidents.gravest)
        for cause, incident in list(part.incidents.active.items()):
            if cause in self.incidents.active:
                part.incidents.resolve(cause, "recovered", part.moment(part.closed_us))
            else:
                self.incidents.active[cause] = msgspec.structs.replace(
                    incident, gpus=[gpu + offset for gpu in incident.gpus]
                )
        if part.life.is_stopped and not self.life.is_stopped:
            self.life = part.life
        self.incidents.lost_gpu_us += part.incidents.lost_gpu_us
        self.incidents.changed += part.incidents.changed


def scores_of(attempt: Attempt, rows: Columns, options: StageOptions) -> Columns:
    """Each GPU's row for the window that was just judged. NaN stands for unknown."""
    scorer, layout = attempt.scorer, attempt.layout
    known = np.where(scorer.live(attempt.closed_us, options), 1, np.nan)
    matched = np.where(layout.per_gpu(rows["series"], rows["matched"]) > 0, 1, np.nan)
    return {
        "score": scorer.gpus["score"] * known,
        "score_low": scorer.gpus["low"] * known,
        "score_high": scorer.gpus["high"] * known,
        "own_us": scorer.gpus["own"] * options.window_us * known,
        "wait_us": layout.per_gpu(rows["series"], rows["wait_us"]) * matched,
        "late_us": layout.per_gpu(rows["series"], rows["late_us"]) * matched,
        "coverage": nan_as_zero(scorer.coverage() * known),
    }
