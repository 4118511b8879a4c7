"""Runs the late-rank model on one attempt: measure, attribute, cost and decide. `late.py` acts on it."""

import math

import msgspec
import numpy as np

from laterank.stream.columns import Array, Columns, clip, extend
from laterank.stream.judge import constants, decide, measure
from laterank.stream.judge.cost import Assessment, Attribution, assess, attribute, job_pace
from laterank.stream.judge.layout import Layout
from laterank.stream.judge.losses import Losses
from laterank.stream.judge.measure import OPS, ROWS, WALL, Totals, periods_of
from laterank.stream.judge.past import Past
from laterank.stream.judge.paused_samples import shared_pauses
from laterank.stream.judge.quantiles import quantile, typical_of
from laterank.stream.judge.silences import Silences
from laterank.stream.judge.steps import Steps
from laterank.stream.stage_options import StageOptions

_GPU_STATE = {"seen_us": 0, "records": 0.0, "expected": 0.0, "strength": 0.0, "run": 0}
_GPU_STATE |= dict.fromkeys(("score", "low", "high", "own"), math.nan)
# The history's rows beyond a sample's amounts, as shares of wall time. The test reads the first two: how late
# the GPU was in matched collectives, and its excess of own time. LOST is what both of them agree on.
BY_MATCHING, BY_OWN_TIME, LOST = range(ROWS, ROWS + 3)


class Scorer(msgspec.Struct):
    steps: Steps = msgspec.field(default_factory=Steps)
    totals: Totals = msgspec.field(default_factory=Totals)
    past: Past = msgspec.field(default_factory=Past)
    # The pasts from when other collectives counted the steps, each with its `Steps.counter`.
    earlier_pasts: list[tuple[Array, Past]] = []
    losses: Losses = msgspec.field(default_factory=Losses)
    silences: Silences = msgspec.field(default_factory=Silences)
    # How much of the time since the window before was lost to a suspension.
    skipped_us: int = 0
    gpus: Columns = {}
    # [row, GPU, sample], newest last.
    history: Array = msgspec.field(default_factory=lambda: np.zeros((LOST + 1, 0, 0), np.float32))
    # The latest samples, which join the past if no GPU comes under suspicion soon after them.
    unproven: list[tuple[float, float, Columns]] = []
    step_us: float = 0
    # The dump interval as last seen: the shortest silence that a GPU ended in the latest window.
    dump_us: int = 0
    # How many samples make the span over which a fault must last.
    span_samples: int = 4
    cut_us: int = 0
    # The samples since a GPU last got a new counter. The waiting of the first is counted only in part.
    since_restart: int = 0
    # Whether the job has other processes, which no collective has joined to these yet.
    has_siblings: bool = False
    # Whether its hosts were seen to drift apart. Only longer steps then prove a cost.
    drifts: bool = False
    # Whether a costly suspect has gone unnamed for want of evidence, so the job cannot be called healthy.
    undecided: bool = False
    # Whether a GPU without peers now works for so much longer than others that it may be slow.
    is_uneven: bool = False
    # Whether a GPU has lately passed the test and seemed costly, and when. It may have been named or excused.
    has_suspect: bool = False
    suspected_us: int = 0

    @property
    def samples(self) -> int:
        return int(self.history.shape[2])

    def skip_suspension(self, layout: Layout, rows: Columns, last_us: int, options: StageOptions) -> bool:
        """Comes before `observe`. Returns whether the job was suspended since its record at `last_us`."""
        self.skipped_us, steps = 0, self.steps
        launches = int(steps.series["ops"][steps.counter[0]]) if len(steps.counter) else 0
        silent_us = int(rows["first_us"].min()) - last_us
        knows_step = (
            silent_us > constants.SILENT_US
            and self.samples >= self.span_samples
            and not self.is_early(layout, 0)
        )
        if not self.silences.note(rows, last_us, self.step_us, launches, knows_step):
            return False
        self.skipped_us = max(round(silent_us - max(self.step_us, options.window_us)), 0)
        if self.gpus:
            self.cut_us += self.skipped_us
            self.gpus["seen_us"] += self.skipped_us
            steps.channels["first_us"] += self.skipped_us
        return True

    def observe(self, layout: Layout, rows: Columns, now_us: int, options: StageOptions) -> bool:
        """Takes one window's rows, and returns whether they complete a sample."""
        self.cut_us = self.cut_us or now_us - options.window_us
        self._count_records(layout, rows, now_us)
        counter = self.steps.counter
        rows = self.silences.without_suspension(
            layout, rows, counter, self.history[:, :, -self.span_samples :]
        )
        moved, were_parts = self.steps.observe(layout, rows, now_us, self.past)
        layout.set_sends_aside(not self.steps.sends_in_steps(layout))
        self.losses.observe(layout, rows)
        if moved.any():
            self.totals.restart(moved)
            self.since_restart = 0
            self._change_past(counter)
        elif were_parts:
            self.past, self.unproven = Past(), []
        if were_parts or self.history.shape[1] < len(moved):
            self.history = np.zeros((LOST + 1, len(moved), 0), np.float32)
        lossy = self.losses.fewer_whole_than(constants.WHOLE_WITHOUT_LOSS) or self.losses.of_lanes()
        amounts, counted = measure.window_amounts(layout, self.steps, rows, lossy or layout.sample < 1)
        series = rows["series"][counted]
        most_readings = constants.HISTORY + int((options.max_skew_s * 1e6 + self.step_us) / options.window_us)
        self.totals.add(
            amounts, layout.of_series["gpu"][series], self.steps.series["position"][series], most_readings
        )
        if now_us - self.cut_us < self._shortest_sample_us(options):
            return False
        behind_share = constants.NOT_WAITED_FOR if self.losses.of_collectives() else 0
        live = self.live(now_us, options)
        sample = self.totals.cut(self.steps.cohort, live, self.steps.ops_in_step, behind_share)
        if sample is None:
            return False
        if not layout.unseen_ranks or self.steps.age_us() > options.max_skew_s * 1e6:
            self.totals.drop_spent(live)
        if not sample[WALL].any():
            return False
        self.cut_us = now_us
        self._add_sample(layout, sample, options)
        return True

    def assess(self, layout: Layout, samples: int, page_score: float, *, trimmed: bool = False) -> Assessment:
        """Over the last samples. `trimmed` leaves out the one with the longest steps, a pause perhaps."""
        span = self.latest(samples)[:ROWS]
        amounts = span.sum(axis=2, dtype=float)
        if trimmed:
            amounts -= span[:, :, periods_of(span).argmax()]
        return assess(layout, self._attribute(layout, amounts, page_score), self.past, page_score)

    def _attribute(self, layout: Layout, amounts: Array, page_score: float) -> Attribution:
        once = self.steps.once_in_step(layout)
        return attribute(layout, self.steps.cohort, amounts, self.past, page_score, once)

    def latest(self, samples: int) -> Array:
        """The history's last samples, less those with a pause that the main suspect did not cause."""
        span = self.history[:, :, -samples:]
        if span.shape[2] <= constants.LEAST_SPAN_SAMPLES:
            return span
        wall_us, ops = span[WALL].mean(axis=0), span[OPS].mean(axis=0)
        paused = shared_pauses(wall_us, ops, span[BY_OWN_TIME], self.past.swing_us)
        return span[:, :, ~paused] if paused.any() else span

    def suspect(self) -> None:
        """Raises a doubt, which like an incident lasts through a lull."""
        self.has_suspect, self.suspected_us = True, self.cut_us

    def forget_lateness(self, gpus: list[int]) -> None:
        """Their lateness so far belongs to an incident that is resolved, and is no evidence for the next."""
        self.history[BY_MATCHING : BY_OWN_TIME + 1, gpus] = 0

    def lengthened(self) -> Array:
        """By sample, the share of its steps by which they are longer than the past's."""
        shares: Array = 1 - self.past.period_us / self.sample_periods_us()
        return shares

    def is_slower_than_at_first(self) -> bool:
        return self.recent_period_us() > constants.WARM_UP_RATIO * self.past.first_period_us

    def recent_period_us(self) -> float:
        """The period of a typical sample of the last span, which a pause does not move."""
        return quantile(self.sample_periods_us()[-self.span_samples :], constants.TYPICAL)

    def span_us(self, gpu: int, samples: int) -> float:
        return float(self.history[WALL, gpu, -samples:].sum())

    def live(self, now_us: int, options: StageOptions) -> Array:
        patience_us = max(self.silent_us(), constants.SILENT_STEPS * options.window_us)
        if not self.step_us:
            patience_us = constants.LONGEST_STEP_US
        live: Array = now_us - self.gpus["seen_us"] <= patience_us
        return live

    def silent_us(self) -> float:
        """After so long without a record, a GPU has stopped reporting."""
        steps_us, dumps_us = constants.SILENT_STEPS * self.step_us, constants.SILENT_DUMPS * self.dump_us
        return max(steps_us, dumps_us, constants.SILENT_US)

    def resolve_after_us(self, options: StageOptions) -> float:
        return max(options.resolve_after_s * 1e6, options.page_after_steps * self.step_us)

    def coverage(self) -> Array:
        coverage: Array = self.gpus["records"] / np.maximum(self.gpus["expected"], 1e-9)
        return coverage

    def latest_excess(self) -> float:
        """The largest excess in the last sample, or infinity before there is one."""
        return float(self.history[BY_OWN_TIME, :, -1].max()) if self.samples else math.inf

    def is_early(self, layout: Layout, gpu: int) -> bool:
        # Peers that hardly leave NCCL are queued behind gradient buckets, whose overlap then does not show.
        saturated = typical_of(self.gpus["own"]) < constants.QUEUED_OWN_SHARE
        return self.steps.may_be_in_first_step(layout, gpu, self.has_siblings, saturated)

    def skewed_windows(self) -> int:
        """By how many windows some hosts' clocks are ahead of others'."""
        return max(len(self.totals.readings) - 2, 0)

    def sample_periods_us(self) -> Array:
        return periods_of(self.history)

    def periods_us(self, ago_us: float) -> tuple[float, float]:
        """The counter's mean period until so long ago, and since then. 0 where the history has none."""
        # The first sample holds the job's warm-up.
        wall_us, ops = (self.history[row, :, :0:-1].mean(axis=0) for row in (WALL, OPS))
        ages_us = np.cumsum(wall_us)
        until, since = (
            float(wall_us[chosen].sum() / max(ops[chosen].sum(), 1))
            for chosen in (ages_us - wall_us >= ago_us, ages_us <= ago_us)
        )
        return until, since

    @staticmethod
    def _shortest_sample_us(options: StageOptions) -> float:
        return max(options.page_after_s * 1e6 / constants.SAMPLES_IN_SPAN, options.window_us)

    def _change_past(self, counter_before: Array) -> None:
        """A past is in units of the counters' collectives. It is of use again when an evaluation is over."""
        if self.past.known:
            self.earlier_pasts = [
                *self.earlier_pasts[1 - constants.KEPT_PASTS :],
                (counter_before, self.past),
            ]
        fitting = (
            past for counter, past in self.earlier_pasts[::-1] if np.array_equal(counter, self.steps.counter)
        )
        self.past, self.unproven = next(fitting, Past()), []
        self.earlier_pasts = [each for each in self.earlier_pasts if each[1] is not self.past]

    def _count_records(self, layout: Layout, rows: Columns, now_us: int) -> None:
        if len(self.gpus.get("score", ())) < len(layout.gpus):
            extend(self.gpus, len(layout.gpus), _GPU_STATE)
        series, kept = rows["series"], 1 - constants.COUNT_FADING
        records = layout.per_gpu(series, rows["ops"])
        if seen_us := int(self.gpus["seen_us"][records > 0].max()):
            self.dump_us = now_us - seen_us
        self.gpus["seen_us"][records > 0] = now_us
        for name, amounts in (("records", records), ("expected", layout.per_gpu(series, rows["expected"]))):
            self.gpus[name] = self.gpus[name] * np.where(records > 0, kept, 1) + amounts

    def _add_sample(self, layout: Layout, sample: Array, options: StageOptions) -> None:
        past, page_score = self.past, options.page_score
        one = self._attribute(layout, sample, page_score)
        late = one.waiting.late
        signals = np.array([late - one.waiting.hidden, one.estimate])
        if past.known:
            # However much overlap amplifies a lateness, a rise in it is news.
            signals = np.maximum(
                signals, [late, one.excess] - np.maximum([past.usual["late"], past.usual["excess"]], 0)
            )
        lost = np.minimum(np.where(layout.exchanges, np.inf, signals[0]), one.estimate)
        column = np.concatenate([sample, signals, lost[None]]).astype(np.float32)
        self.history = np.concatenate(
            [self.history[:, :, 1 - constants.HISTORY :], column[:, :, None]], axis=2
        )
        self._time_steps(layout, options)

        # Lost records and an uneven pace make a score noisy, so it is taken over longer.
        samples = self.span_samples * (1 + (self.losses.of_collectives() or past.is_uneven()))
        span = (
            self.assess(layout, samples, page_score)
            if self.samples > 1
            else assess(layout, one, past, page_score)
        )
        # The very first steps show who started late, not who is slow.
        trusted = (
            self.samples >= constants.LEAST_PAST_SAMPLES or job_pace(sample)[1] >= constants.ASSUMED_BUCKETS
        )
        known = np.where(trusted & (self.coverage() >= constants.LEAST_COVERAGE * layout.sample), 1, np.nan)
        known[np.isnan(span.own)] = np.nan
        self.gpus |= {"score": span.score * known, "low": span.low * known, "high": span.high * known}
        self.gpus["own"] = clip(span.own, 0, 1)
        self.is_uneven = bool((span.high[layout.lacks_peers] >= constants.DOUBT_SCORES * page_score).any())

        # Overlap can bring a real fault's score to zero, so its plain lateness also raises a doubt.
        seeming = np.maximum(span.score, span.waiting.late - span.waiting.hidden)
        costly = seeming >= constants.DOUBT_SCORES * page_score
        costly |= np.maximum(span.excess, span.waiting.late) >= constants.SATURATED
        # The test of lateness is skipped while no GPU costs enough for its outcome to matter.
        strength, run = np.zeros(len(late)), np.zeros(len(late), np.int64)
        if (costly | (span.score >= constants.RESOLVED_SCORES * page_score)).any():
            strength, run = self._test_lateness(layout, options)
        self.gpus |= {"strength": strength, "run": run}
        # Only a sample of all GPUs clears a suspect. A job's last ones lack the hosts whose clocks lag.
        if sample[WALL].all() and self.cut_us - self.suspected_us >= self.resolve_after_us(options):
            self.has_suspect = False
        # Where records are lost, samples may be too few for the test, so great lateness alone raises a doubt.
        is_very_late = self.losses.of_collectives() and span.waiting.late.max() >= constants.SATURATED
        if is_very_late or ((strength >= 1) & costly).any():
            self.suspect()

        shares = {"own": one.own, "late": late, "excess": one.excess, "estimate": one.estimate}
        shares["exchange_bytes"] = measure.exchange_bytes(sample)
        # The first sample also holds the job's warm-up.
        if self.samples > 1 and self.since_restart:
            self.unproven.append((*job_pace(sample), shares))
        self.since_restart += 1
        if ((strength >= constants.SUSPECTED) & (span.added >= page_score)).any():
            self.unproven = []
        elif len(self.unproven) > (self.span_samples if past.known else constants.FIRST_PAST_DELAY):
            past.learn(*self.unproven.pop(0))

    def _test_lateness(self, layout: Layout, options: StageOptions) -> tuple[Array, Array]:
        """Each GPU's strength and run, as `decide.weigh` gives them."""
        limit = decide.threshold(len(layout.gpus), max(self._shortest_sample_us(options), self.step_us))
        lateness = self.history[BY_MATCHING : BY_OWN_TIME + 1]
        if self.past.known:
            # Where hosts drift, some GPU is always late. But only a fault accounts for longer steps.
            longer = self.lengthened()
            explained = np.minimum(lateness[1:], longer) * (lateness[1:] >= constants.PART_OF_WORST * longer)
            lateness = np.concatenate([lateness, explained])
        by_lot = decide.chance_by_lot(
            layout, self.steps, self.history[OPS, :, -self.span_samples :].mean(axis=1)
        )
        return decide.weigh(lateness, by_lot, options.page_score, limit, self.span_samples)

    def _time_steps(self, layout: Layout, options: StageOptions) -> None:
        self.step_us = measure.step_us_of(layout, self.steps, self.history[:, :, -2 * self.span_samples :])
        span_us = max(options.page_after_s * 1e6, options.page_after_steps * self.step_us)
        self.span_samples = max(
            constants.LEAST_SPAN_SAMPLES,
            math.ceil(span_us / max(self._shortest_sample_us(options), self.step_us) - constants.SPAN_SLACK),
        )
