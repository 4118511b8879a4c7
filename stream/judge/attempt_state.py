"""What is known of one attempt of a job: its layout, scores and incidents. The detectors work on this."""

import msgspec
import numpy as np

from laterank.model.blind_spots import BLIND_SPOTS, BlindSpot
from laterank.model.verdicts import Verdict
from laterank.model.wording import listed
from laterank.stream.columns import Array, Columns, length, take
from laterank.stream.judge.activity import Activity
from laterank.stream.judge.constants import LEAST_COVERAGE, WHOLE_FOR_HEALTHY
from laterank.stream.judge.frozen_counts import FrozenCounts
from laterank.stream.judge.incident_tracker import IncidentTracker, Moment
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.life import Life, Signal
from laterank.stream.judge.liveness import Liveness
from laterank.stream.judge.scorer import Scorer
from laterank.stream.stage_options import StageOptions

_UNDECIDED = (
    "Some GPUs keep their peers waiting, but the records do not show which is at fault, or whether it costs "
    "time. Compare this run with a good one by `laterank diagnose --against`."
)


class AttemptState(msgspec.Struct):
    job: str
    id: str
    started_us: int
    last_us: int
    # The end of the last window that was judged. Earlier rows come too late.
    closed_us: int = 0
    life: Life = msgspec.field(default_factory=Life)
    layout: Layout = msgspec.field(default_factory=Layout)
    # State formats 1 and 2 have another scorer's state, which is left out: scoring starts afresh.
    scorer: Scorer = msgspec.field(default_factory=Scorer)
    activity: Activity = msgspec.field(default_factory=Activity)
    liveness: Liveness = msgspec.field(default_factory=Liveness)
    incidents: IncidentTracker = msgspec.field(default_factory=IncidentTracker, name="ledger")
    # The attempts that turned out to be parts of this one.
    parts: list[str] = []
    cluster: str | None = None
    labels: str = "{}"
    records: int = 0
    late_records: int = 0
    window_coverage: float = 1
    # How many GPUs the job has gone on without.
    departed: int = 0
    # The GPUs whose records stopped while the others' went on, and the share of all GPU time that they lack.
    absent_gpus: list[int] = []
    absent_share: float = 0
    # Why nothing can be said at present, if so.
    missing: str | None = None
    blind_spots: list[BlindSpot] = []
    # Whether some transfers are slow or have begun to be, which makes the waiting uneven too.
    transfers_slow: bool = False
    # The largest share of wall time that a GPU spends on its transfers being slow.
    slow_transfer_share: float = 0
    # Whether the records began like those of two pipeline stages: see blind_spots.py.
    pairs_stages: bool = False
    # The time between collectives above which the steps count as lengthened by unseen waiting; 0 if not.
    unexplained_period_us: float = 0
    # What the store was last told: rows written in all, the jobs row, and the layout's revision.
    writes: int = 0
    written: tuple[int, str, int] | None = None
    members_revision: int = -1

    def moment(self, now_us: int) -> Moment:
        gpus = self._gpus_in_use()
        return Moment(self.job, self.id, now_us, gpus, self.window_coverage, self.cluster, self.labels)

    def _gpus_in_use(self) -> int:
        return len(self.layout.gpus) + self.layout.unseen_ranks - self.departed

    def verdict(self) -> Verdict:
        """Once nothing more is heard of it, an attempt keeps the gravest verdict that it reached."""
        if self.life.has_ended or self.life.state == "unknown":
            gravest = self.incidents.gravest
            unsure = self.absent_gpus or self.scorer.undecided or self.doubt()
            return "insufficient_data" if gravest == "healthy" and unsure else gravest
        return self.incidents.current() or (
            "insufficient_data" if self.missing or self.doubt() else "healthy"
        )

    def runs_beside(self, other: "AttemptState", now_us: int, options: StageOptions) -> bool:
        """Whether it still runs, and began within a step of the other, as far as the hosts' clocks tell."""
        together = abs(self.started_us - other.started_us) <= options.max_skew_s * 1e6 + self.scorer.step_us
        return together and bool(self.scorer.gpus) and bool(self.scorer.live(now_us, options).any())

    def observe(self, rows: Columns, fastest: Columns, window_end_us: int, options: StageOptions) -> bool:
        """Takes one window's rows, and returns whether they complete a sample."""
        layout, scorer = self.layout, self.scorer
        passed_us = window_end_us - self.closed_us if self.closed_us else options.window_us
        if scorer.skip_suspension(layout, rows, self.last_us, options):
            self.incidents.add_suspension(self.last_us, scorer.silences.end_us)
            passed_us -= scorer.skipped_us
        self.closed_us, self.last_us = window_end_us, max(self.last_us, int(rows["last_us"].max()))
        self.records += int(rows["ops"].sum())
        self.liveness.observe(layout, rows)

        layout.add_exchanges(rows["series"][rows["exchange"]])
        p2p = take(fastest, fastest["sender"] >= 0) if fastest else {}
        if length(p2p):
            self._learn_lanes(p2p)
        updated = scorer.observe(layout, rows, window_end_us, options)
        span_us = scorer.span_samples * max(scorer.step_us, options.window_us)
        p2p_transfer_us = float((p2p["count"] * p2p["ends"]) @ p2p["exec_us"]) if p2p else 0.0
        self.activity.observe(layout, rows, p2p_transfer_us, passed_us, span_us)
        layout.doubt(self.activity.doubtful_comm(layout))
        live = scorer.live(window_end_us, options)
        self._find_absent(live)
        self.window_coverage = float(scorer.coverage() @ live) / self._gpus_in_use()
        return updated

    def conclude(self, blind_spots: list[BlindSpot], options: StageOptions) -> None:
        """Ends the work on a window that `observe` has taken."""
        self.blind_spots = blind_spots
        self.missing = self._missing(int((~self.scorer.live(self.closed_us, options)).sum()) - self.departed)
        if not self.missing:
            self.incidents.reached("healthy")
        self.incidents.charge(self.moment(self.closed_us))

    def coverage(self) -> float:
        return min(self.activity.coverage(self.layout), 1 - self.absent_share)

    def _find_absent(self, live: Array) -> None:
        self.departed, self.absent_gpus, self.absent_share = 0, [], 0
        if live.all():
            return
        departed, absent_us = self.liveness.departed(self.layout), self.liveness.absent_us(self.layout)
        absent = ~live & ~departed & (absent_us > self.scorer.silent_us())
        self.departed, self.absent_gpus = int((departed & ~live).sum()), np.flatnonzero(absent).tolist()
        self.absent_share = float((absent_us * absent).mean()) / max(self.last_us - self.started_us, 1)

    def _learn_lanes(self, p2p: Columns) -> None:
        layout = self.layout
        p2p = take(p2p, ~layout.of_series["exchange"][p2p["series"]] & (p2p["receiver"] >= 0))
        comms = (layout.series[number].comm for number in p2p["series"].tolist())
        layout.add_lanes(zip(comms, p2p["sender"].tolist(), p2p["receiver"].tolist(), strict=True))

    def _missing(self, silent_gpus: int) -> str | None:
        layout, scorer = self.layout, self.scorer
        if layout.unseen_ranks:
            return (
                f"{layout.unseen_ranks} or more ranks have written no Inspector record. "
                "Collect the files of every node, and create the dump folder before the job starts."
            )
        if (coverage := float(scorer.coverage().mean())) < LEAST_COVERAGE * layout.sample:
            return (
                f"Only {coverage:.0%} of the records were written. "
                "Shorten the dump interval, or use NCCL 2.30 or later (see `laterank env`)."
            )
        if silent_gpus:
            if len(early := np.flatnonzero(self.liveness.recorded_us(layout) < self.started_us)):
                hosts = sorted({layout.gpus[gpu].place.host for gpu in early})
                return f"Records of {listed(hosts)} are dated long before the other ranks'. Check the clock."
            hosts = sorted({layout.gpus[gpu].place.host for gpu in self.absent_gpus})
            where = f" on {listed(hosts)}" if hosts else ""
            return (
                f"{silent_gpus} of {len(layout.gpus)} GPUs have stopped reporting. Check their agents{where}."
            )
        if len(layout.gpus) < 2:
            return "Only one GPU has written records, so it has no peer to compare with."
        if "send_recv" in self.blind_spots:
            return BLIND_SPOTS["send_recv"]
        if scorer.losses.fewer_whole_than(WHOLE_FOR_HEALTHY * layout.sample):
            return BLIND_SPOTS["lost_records"]
        if scorer.undecided:
            return _UNDECIDED
        if scorer.samples < scorer.span_samples:
            return "Too few steps were recorded. Let the job run for longer."
        return None

    def doubt(self) -> str | None:
        """Why it cannot be called healthy at this moment, even if no data is missing."""
        if "unseen_waiting" in self.blind_spots:
            return BLIND_SPOTS["unseen_waiting"]
        if self.scorer.has_suspect:
            return BLIND_SPOTS["ring_overlap"] if "ring_overlap" in self.blind_spots else _UNDECIDED
        return BLIND_SPOTS["no_peers"] if self.scorer.is_uneven else None

    def signal(self, signal: Signal, now_us: int | None = None) -> None:
        self.life.take(signal, self.incidents, self.moment(now_us or self.last_us))

    def seen_us(self, frozen: FrozenCounts | None) -> int:
        """The latest time at which its processes are known to have lived."""
        answered_us = frozen.answered_us if frozen else 0
        return max(self.last_us, int(self.liveness.gpus["alive_us"].max()), answered_us)
