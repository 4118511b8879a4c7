"""How often a simulated hang is pinned to its culprits, how soon, and how often a harmless job pages.

The jobs are the accuracy benchmark's. Exits with 1 if a target is missed.
"""

import argparse
import heapq
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from bench.accuracy_jobs import Job, as_flags, scenario
from bench.hang_sources import SimulatedJob, StuckKernel
from laterank.formats.ras.job_status import JobStatus
from laterank.formats.ras.reply_parser import parse_reply
from laterank.local.pipeline import Stages
from laterank.model.frames import END_US, Frame, FrameHeader, Watermark
from laterank.model.gpu_reading import GpuReading
from laterank.model.incidents import Incident, Suspect
from laterank.model.ras_report import RasReport
from laterank.model.tables import Rows
from laterank.producers.health.first_rank import has_first_rank
from laterank.producers.health.gpu_watch import SAMPLE_INTERVAL_S, GpuWatch
from laterank.producers.health.gpus import read_utilisation
from laterank.producers.health.ras_watch import INTERVAL_S, RasWatch
from laterank.producers.simulator.cluster import Cluster
from laterank.producers.simulator.debug_text import DebugText
from laterank.producers.simulator.decoded import batches
from laterank.producers.simulator.spec import JobSpec
from laterank.stream.stage_options import StageOptions
from tests.support.formats import READ_AT_US, frame_of, frames_of
from tests.support.hangs import reduced
from tests.support.ras import RasJob, as_json, as_text
from tests.support.stages import Views


class Source(NamedTuple):
    name: str
    render: Callable[[RasJob], bytes]
    # The agents can read the INIT lines, and so know where the first rank runs.
    finds_first_rank: bool = True
    has_records: bool = False
    has_nvml: bool = False
    has_ras: bool = True


RECORDS_ALONE = Source("Inspector alone", as_json, has_records=True, has_ras=False)
LIVE_SOURCES = (
    Source("RAS, JSON", as_json),
    Source("RAS, text", as_text),
    Source("RAS, in turns", as_text, finds_first_rank=False),
    Source("RAS, Inspector", as_json, has_records=True),
    Source("NVML, JSON", as_json, has_nvml=True),
    Source("NVML, text", as_text, has_nvml=True),
    Source("NVML, Inspector", as_json, has_records=True, has_nvml=True),
    RECORDS_ALONE,
)
DUMPS = "Flight Recorder"
# The culprit stops launching, or its GPU never ends a computation. In the second kind it cannot be told from
# those that wait for it, so there the only target is that no finding names others without it.
HANGS = ("stall", "stuck kernel")
# Seeds below this are for tuning.
FIRST_HELD_OUT_SEED = 7_000_000
LEAST_EXACT, MOST_DELAY_S = 0.95, 60
# How long a hung job is watched, and a finished one before its port closes.
_WATCHED_S = 170
_MOST_GPUS = 128
# Rank 0 alone saves a checkpoint for so long, which is beyond --frozen-after-s.
_LONE_PAUSE_S = (50, 110)


class Outcome(NamedTuple):
    source: str
    spec: JobSpec
    culprits: set[int]
    # Those of the first incident.
    suspects: set[int]
    # From the job's standstill to the incident, and to its page. None if that never came.
    named_s: float | None
    paged_s: float | None
    # The state and verdict that it was left with.
    standing: tuple[str | None, str | None]
    # Sought only for the misses without NVML.
    has_twin: bool | None = None


def _frame(watermark: Watermark) -> Frame:
    return Frame(FrameHeader(agent="agent", read_at_us=READ_AT_US, watermarks=[watermark]), b"")


def _openings(job: SimulatedJob) -> list[bytes]:
    """Each GPU's INIT lines, which `laterank env` has every job write."""
    text, spec = DebugText(job.engine), job.engine.spec
    return [text.opening(gpu, spec.start_us) for gpu in range(spec.gpus)]


def _reports(job: SimulatedJob, source: Source, until_s: float) -> Iterator[RasReport]:
    """Every node has an agent, and each decides for itself when to ask."""
    spec, replies = job.engine.spec, dict[bytes, JobStatus]()
    rng, openings, agents = random.Random(spec.seed), _openings(job), []
    for gpu in range(0, spec.gpus, spec.gpus_per_host):
        agents.append((rng.uniform(0, INTERVAL_S), watch := RasWatch(job.address(gpu).__eq__, rng)))
        if source.render is as_text and source.finds_first_rank:
            own = slice(gpu, gpu + spec.gpus_per_host)
            writers = {(each.host, each.pid) for each in job.cluster.processes[own]}
            watch.has_first_rank = has_first_rank(openings[own], writers, spec.gpus)
    for tick in range(int(until_s / INTERVAL_S)):
        for phase_s, watch in sorted(agents, key=lambda agent: agent[0]):
            if watch.is_due(now_s := tick * INTERVAL_S + phase_s):
                launches = job.launches(now_s)
                if launches.tobytes() not in replies:
                    replies = {launches.tobytes(): parse_reply(source.render(job.ras(launches)))}
                yield watch.take(replies[launches.tobytes()], now_s, spec.start_us + round(now_s * 1e6))


def _readings(job: SimulatedJob, until_s: float) -> Iterator[tuple[int, list[GpuReading]]]:
    """Each node's samples, with their times."""
    spec, rng, processes = job.engine.spec, random.Random(-job.engine.spec.seed), job.cluster.processes
    firsts = range(0, spec.gpus, spec.gpus_per_host)
    phases_s = sorted((rng.uniform(0, SAMPLE_INTERVAL_S), first) for first in firsts)
    watches = {first: GpuWatch(lambda _: False) for first in firsts}
    for tick in range(int(until_s / SAMPLE_INTERVAL_S)):
        for phase_s, first in phases_s:
            now_s, host = tick * SAMPLE_INTERVAL_S + phase_s, processes[first].host
            nvml = job.nvml(range(first, min(first + spec.gpus_per_host, spec.gpus)), now_s)
            sample = watches[first].take(read_utilisation(nvml), now_s).items()
            readings = [GpuReading(host=host, pid=pid, **held._asdict()) for pid, held in sample]
            yield spec.start_us + round(now_s * 1e6), readings


def _news(job: SimulatedJob, source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """What the agents add to their watermarks, in order of time."""
    until_s = job.stopped_s + _WATCHED_S
    reports = ((each.asked_at_us, {"ras": each}) for each in _reports(job, source, until_s * source.has_ras))
    readings = ((at_us, {"gpus": each}) for at_us, each in _readings(job, until_s * source.has_nvml))
    return heapq.merge(reports, readings, key=lambda each: each[0])


def _results(job: SimulatedJob, logs: list[Frame], source: Source) -> Iterator[tuple[int, Rows]]:
    """The stages' rows, each with the time at which they came."""
    stages, name = Stages(StageOptions()), logs[0].header.chunks[0].job
    news = _news(job, source)
    if not source.has_records:
        for at_us, fields in news:
            watermark = Watermark(job=name, event_us=None, caught_up=True, **fields)
            yield at_us, stages.feed([*logs, _frame(watermark)], at_us // 1000)
            logs = []
        return
    stages.feed(logs, job.engine.spec.start_us // 1000)
    waiting = next(news, None)
    for batch in batches(job.engine.spec, job=name, batch_s=2):
        [watermark], answered = batch.watermarks, []
        if watermark.event_us == END_US:
            return
        while waiting and waiting[0] <= batch.clock_ms * 1000:
            answered.append(replace(watermark, **waiting[1]))
            waiting = next(news, None)
        yield batch.clock_ms * 1000, stages.feed_decoded(batch.rows, answered or [watermark], batch.clock_ms)


def _watch(job: SimulatedJob, logs: list[Frame], source: Source) -> Outcome:
    views, first, named_s, paged_s = Views(), None, None, None
    for now_us, rows in _results(job, logs, source):
        views.add({name: rows[name] for name in ("incidents", "jobs") if name in rows})
        stalls = [row for row in views["incidents"] if row["verdict"] == "stalled"]
        delay_s = (now_us - job.engine.spec.start_us) / 1e6 - job.stopped_s
        if stalls and not first:
            first, named_s = stalls[0], delay_s
        if any(row["pages"] for row in stalls):
            paged_s = delay_s
            break
    standing = next(((row["state"], row["verdict"]) for row in views["jobs"]), (None, None))
    return Outcome(
        source.name, job.engine.spec, _culprits(job), _named(job, first), named_s, paged_s, standing
    )


def _from_dumps(job: SimulatedJob, logs: list[Frame]) -> Outcome:
    spec, name = job.engine.spec, logs[0].header.chunks[0].job
    # A rank that is stuck with the interpreter's lock held, as in every fourth job here, writes no dump.
    absent = job.engine.culprits if spec.seed % 4 == 0 else []
    dumps = [
        frame_of(reduced(job.flight_recorder(gpu), f"trace_{gpu}"), path=f"trace_{gpu}")
        for gpu in range(spec.gpus)
        if gpu not in absent
    ]
    views, end = Views(), _frame(Watermark(job=name, event_us=END_US))
    views.add(Stages(StageOptions()).feed([*logs, *dumps, end], spec.start_us // 1000))
    page = next(iter(views.pages()), None)
    delay_s = 0 if page else None
    return Outcome(DUMPS, spec, _culprits(job), _named(job, page), delay_s, delay_s, (None, None))


def _rank_of(suspect: Suspect, job: SimulatedJob) -> int:
    """-1 unless all that is said of the suspect fits one GPU. Dumps alone give a rank and no host."""
    fitting = [
        rank
        for rank, each in enumerate(job.cluster.processes)
        if suspect.rank in (None, rank)
        and suspect.host in (None, each.host)
        and suspect.pid in (None, each.pid)
    ]
    return fitting[0] if len(fitting) == 1 else -1


def _named(job: SimulatedJob, row: dict[str, Any] | None) -> set[int]:
    return (
        {_rank_of(each, job) for each in Incident.from_row(row | {"labels": {}}).suspects} if row else set()
    )


def _culprits(job: SimulatedJob) -> set[int]:
    return set(job.engine.culprits) if job.engine.spec.fault == "stall" else set()


def trial(group: str, seed: int, sources: Sequence[Source]) -> list[Outcome]:
    """`group` is one of HANGS, "harmless" or "lone pause"."""
    spec = scenario(Job("stall" if group in HANGS else "harmless", "env", seed)).spec
    if spec.gpus > _MOST_GPUS:
        return []
    if group == "lone pause":
        pause_s = random.Random(seed).uniform(*_LONE_PAUSE_S)
        pauses = {"disturbances": ["rank0_checkpoints"], "pause_s": pause_s}
        spec = JobSpec(**spec.model_dump() | pauses | {"duration_s": 1.5 * spec.pause_every_s + pause_s})
    job = SimulatedJob(spec, seed % 2 == 1, StuckKernel(Cluster(spec)) if group == "stuck kernel" else None)
    logs, found = list(frames_of(b"".join(_openings(job)))), []
    for source in sources:
        outcome = _watch(job, logs, source)
        if (
            group == "stall"
            and outcome.suspects != outcome.culprits
            and source.has_ras
            and not source.has_nvml
        ):
            outcome = outcome._replace(has_twin=job.has_twin(in_records=source.has_records))
        found.append(outcome)
    return found + ([_from_dumps(job, logs)] if group in HANGS else [])


def layout_of(spec: JobSpec) -> str:
    if spec.pipeline > 1:
        return "pipeline"
    return "all-to-all" if spec.experts > 1 else "tensor" if spec.tensor > 1 else "data"


def _share(hits: int, count: int) -> str:
    return f"{hits}/{count} ({hits / count:.0%})"


def _in_time(delays_s: Sequence[float | None]) -> int:
    return sum(delay_s is not None and delay_s <= MOST_DELAY_S for delay_s in delays_s)


def _print_hangs(group: str, source: str, own: list[Outcome]) -> bool:
    """Returns whether the targets are met."""
    print(f"\n{source}, {group}")
    print(f"{'':16}exact           named in time  paged in time  among more  wrong  nobody  no incident")
    for layout in [*sorted({layout_of(each.spec) for each in own}), "all"]:
        rows = [each for each in own if layout in ("all", layout_of(each.spec))]
        exact = [each for each in rows if each.suspects == each.culprits]
        timely = _in_time([each.named_s for each in exact])
        among = sum(each.suspects > each.culprits for each in rows)
        wrong = sum(bool(each.suspects) and not each.suspects >= each.culprits for each in rows)
        nobody = sum(each.named_s is not None and not each.suspects for each in rows)
        print(
            f"  {layout:14}{_share(len(exact), len(rows)):16}{timely:<15}"
            f"{_in_time([each.paged_s for each in exact]):<15}{among:<12}{wrong:<7}{nobody:<8}"
            f"{sum(each.named_s is None for each in rows)}"
        )
    for what, delays_s in (("named", [e.named_s for e in own]), ("paged", [e.paged_s for e in own])):
        if known := [each for each in delays_s if each]:
            print(
                f"  {what} after {statistics.median(known):.0f} s at the median, {max(known):.0f} s at most"
            )
    if missed := [each for each in own if each.has_twin is not None]:
        twins = sum(bool(each.has_twin) for each in missed)
        print(f"  in {twins} of the {len(missed)} misses, another rank's stop leaves the very same evidence")
    if unpaged := Counter(each.standing for each in own if each.paged_s is None):
        print(f"  the state and verdict of those that did not page: {dict(unpaged)}")
    must_be_exact = group == "stall" and source != RECORDS_ALONE.name
    return not wrong and (timely >= LEAST_EXACT * len(own) or not must_be_exact)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.hangs", description=__doc__)
    parser.add_argument("--count", type=int, default=120, help="how many hangs of each kind (default: 120)")
    parser.add_argument("--harmless", type=int, default=80, help="how many harmless jobs (default: 80)")
    parser.add_argument("--lone", type=int, default=30, help="how many in which rank 0 pauses (default: 30)")
    parser.add_argument("--source", default="", help="only the live sources whose names hold this")
    parser.add_argument(
        "--tuning", action="store_true", help="use the seeds for tuning, not the held-out ones"
    )
    parser.add_argument("--list", action="store_true", help="describe each job that was judged wrongly")
    options = parser.parse_args(arguments)
    first = 0 if options.tuning else FIRST_HELD_OUT_SEED
    sources = [source for source in LIVE_SOURCES if options.source in source.name]
    met = True
    for group, count in (
        *((kind, options.count) for kind in HANGS),
        ("harmless", options.harmless),
        ("lone pause", options.lone),
    ):
        outcomes = [each for seed in range(first, first + count) for each in trial(group, seed, sources)]
        for name in dict.fromkeys(each.source for each in outcomes):
            own = [each for each in outcomes if each.source == name]
            if group in HANGS:
                met &= _print_hangs(group, name, own)
                wrong = [each for each in own if each.suspects != each.culprits]
            else:
                wrong = [each for each in own if each.paged_s is not None]
                opened = sum(each.named_s is not None for each in own)
                print(f"{name}, {group}: {_share(len(wrong), len(own))} paged, {opened} had an incident")
                met &= not wrong
            for each in wrong if options.list else ():
                print(f"  named {sorted(each.suspects)} for {sorted(each.culprits)}: {as_flags(each.spec)}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
