"""Asks RAS, samples the job's GPUs, and turns the answers into frames."""

import contextlib
import importlib
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from laterank.formats.ras.reply_parser import BadReply
from laterank.model.frames import END_US, Draft, FrameHeader, Watermark
from laterank.model.gpu_reading import GpuReading
from laterank.model.ras_report import RasReport
from laterank.producers.health.first_rank import HEAD_BYTES, has_first_rank
from laterank.producers.health.gpu_watch import SAMPLE_INTERVAL_S, GpuWatch, Held
from laterank.producers.health.gpus import read_utilisation
from laterank.producers.health.ras_client import RasClient, is_own_address
from laterank.producers.health.ras_watch import INTERVAL_S, RasWatch
from laterank.producers.identity.names import host_in_file_name, job_in_cgroup
from laterank.producers.identity.process_table import Source
from laterank.producers.identity.slurm_jobs import job_of_process
from laterank.producers.tail.byte_sources import FileSource
from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.runtime.service import split_address

log = logging.getLogger(__name__)

# The workers take a source that is silent for long to be dead.
_WATERMARK_INTERVAL_S = 2.0
# While Kafka is away, only the latest reports wait.
_MOST_WAITING = 4
_SEEK_FIRST_RANK_S = 30.0
# Where NVML is slow, samples become rarer, so that they take no more of a core than this.
_MOST_SAMPLING_SHARE = 0.005


class RasPoller:
    def __init__(self, client: RasClient, options: SourceOptions, tailer: Tailer) -> None:
        self._client, self._options, self._tailer = client, options, tailer
        self._watch: RasWatch | None = None
        # From the asking thread: each report with the job's pids on this node, or None when the job is gone.
        self._waiting: deque[tuple[RasReport, set[int]] | None] = deque(maxlen=_MOST_WAITING)
        self._gpu_watch = GpuWatch(tailer.known_files.processes.is_suspended)
        # From the sampling thread: the latest sample, until it is sent.
        self._sampled: deque[dict[int, Held]] = deque(maxlen=1)
        self._problem = ""
        self._job: str | None = None
        self._sent_s = self._sought_s = -math.inf

    def start(self, stop: threading.Event) -> None:
        """An answer can take many seconds, and the logs must keep flowing."""

        def run() -> None:
            due_s = time.monotonic()
            while not stop.wait(due_s - time.monotonic()):
                due_s = max(due_s, time.monotonic())
                self.tick(due_s, time.time_ns() // 1000)
                due_s += INTERVAL_S

        threading.Thread(target=run, name="ras", daemon=True).start()

    def start_sampling(self, nvml: Any, stop: threading.Event) -> None:
        """In another thread, because a faulty GPU can block NVML forever."""

        def run() -> None:
            cpu_s = 0.0
            while not stop.wait(max(SAMPLE_INTERVAL_S, cpu_s / _MOST_SAMPLING_SHARE)):
                began_s = time.thread_time()
                self.sample(nvml, time.monotonic())
                cpu_s = time.thread_time() - began_s

        threading.Thread(target=run, name="gpus", daemon=True).start()

    def sample(self, nvml: Any, now_s: float) -> None:
        self._sampled.append(self._gpu_watch.take(read_utilisation(nvml) if self._watch else [], now_s))

    def tick(self, now_s: float, now_us: int, is_own: Callable[[str], bool] = is_own_address) -> None:
        """Call it every INTERVAL_S."""
        if self._watch and not self._watch.is_due(now_s) and self._client.is_listening():
            return
        try:
            status = self._client.ask()
        except (OSError, BadReply) as error:
            if self._problem != str(error):
                log.warning("cannot ask NCCL's RAS at %s: %s. Trying again.", self._client, error)
            self._problem = str(error)
            return
        self._problem = ""
        if status is not None:
            self._watch = self._watch or RasWatch(is_own, random.Random())
            self._waiting.append((self._watch.take(status, now_s, now_us), set(self._watch.own_pids)))
        elif self._watch:
            self._watch = None
            self._waiting.append(None)

    def drafts(self, now_s: float) -> list[Draft]:
        """Never waits. To the workers RAS is a source of its own, which keeps the job open while it runs."""
        watermarks = []
        while self._waiting:
            answer = self._waiting.popleft()
            job = self._name_job(answer[1], now_s) if answer else None
            if self._job and job != self._job:
                watermarks.append(Watermark(job=self._job, event_us=END_US))
            self._job = job
            if job and answer:
                place = {"cluster": self._options.cluster, "labels": self._options.labels}
                report = answer[0].model_copy(update=place)
                watermarks.append(Watermark(job=job, event_us=None, caught_up=True, ras=report))
        self._seek_first_rank(now_s)
        if self._job and self._sampled and (gpus := self._readings(self._job, self._sampled.popleft())):
            watermarks.append(Watermark(job=self._job, event_us=None, caught_up=True, gpus=gpus))
        if self._job and not watermarks and abs(now_s - self._sent_s) >= _WATERMARK_INTERVAL_S:
            watermarks.append(Watermark(job=self._job, event_us=None, caught_up=True))
        if not watermarks:
            return []
        self._sent_s = now_s
        agent = f"{self._tailer.agent}-ras"
        return [Draft(FrameHeader(agent=agent, read_at_us=round(now_s * 1e6), watermarks=watermarks), [])]

    def _readings(self, job: str, sample: dict[int, Held]) -> list[GpuReading]:
        """Of the job's own processes. The logs' names are better than RAS's, and hold in containers too."""
        watch, files = self._watch, self._tailer.known_files.jobs.get(job)
        own = {pid: (address, pid) for pid, address in (watch.own_pids if watch else {}).items()}
        own |= files.writers.host_pids() if files else {}
        return [
            GpuReading(host=own[pid][0], pid=own[pid][1], **held._asdict())
            for pid, held in sample.items()
            if pid in own
        ]

    def _seek_first_rank(self, now_s: float) -> None:
        watch, known_files = self._watch, self._tailer.known_files
        job, gpus = known_files.jobs.get(self._job or ""), watch and watch.gpus_in_text
        if not (watch and job and gpus) or abs(now_s - self._sought_s) < _SEEK_FIRST_RANK_S:
            return
        self._sought_s, hostname = now_s, known_files.processes.hostname
        own = {
            writer
            for writer, state in job.writers.states.items()
            if state.liveness == "alive" or (state.liveness == "unseen" and writer[0] == hostname)
        }
        heads = []
        for file in job.files:
            source = file.source
            if isinstance(source, FileSource) and own & file.writers and not host_in_file_name(source.path):
                # The tailer reports a file that cannot be read.
                with contextlib.suppress(OSError):
                    heads.append(source.read(0, HEAD_BYTES))
        watch.has_first_rank = has_first_rank(heads, own, gpus)

    def _name_job(self, pids: set[int], now_s: float) -> str:
        """The name that the job's files have, or would have."""
        if self._options.job:
            return self._options.job
        known_files = self._tailer.known_files
        jobs = sorted(known_files.jobs.values(), key=lambda job: -job.grew_s)
        jobs = [job for job in jobs if job.announced]
        own = [job for job in jobs if any(pid in pids for _, pid in job.writers.states)]
        if found := own or [job for job in jobs if job.writers.any_alive() and not pids]:
            return found[0].name
        table = known_files.processes
        for pid in sorted(pids):
            process = table.guess((table.hostname, pid), now_s, now_s, Source())
            cgroup = table.owner(process).cgroup if process else ""
            if name := job_of_process(pid) or job_in_cgroup(cgroup, table.hostname):
                return name
        # Where the reply names no process of this node, the job is the one whose files grew last.
        return jobs[0].name if jobs and not pids else f"ras-{self._tailer.node}"


def start_polling(
    address: str | None, options: SourceOptions, tailer: Tailer, stop: threading.Event, *, gpus: bool = True
) -> RasPoller | None:
    if address is None:
        return None
    poller = RasPoller(RasClient(*split_address(address)), options, tailer)
    poller.start(stop)
    if gpus:
        poller.start_sampling(importlib.import_module("pynvml"), stop)
    return poller
