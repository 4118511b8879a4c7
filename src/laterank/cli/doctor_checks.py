"""The checks of `laterank doctor`: the files, this shell's settings, Kafka and the store."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from laterank.formats.debug_log.log_format import DebugLog
from laterank.formats.debug_log.log_survey import LogSurvey
from laterank.formats.inspector.plugin_versions import hidden_by
from laterank.formats.inspector.record_format import Inspector
from laterank.formats.inspector.record_survey import RecordSurvey
from laterank.formats.protocol import Finding
from laterank.model.blind_spots import explained
from laterank.model.errors import LaterankError, Unavailable
from laterank.model.frames import Frame
from laterank.model.wording import counted, duration, listed, quoted, size
from laterank.producers.identity.names import host_in_file_name
from laterank.producers.tail.source_options import SourceOptions
from laterank.producers.tail.tailer import Tailer
from laterank.store.store_options import StoreOptions
from laterank.transport.kafka import CONNECT_TIMEOUT_S, admin_client
from laterank.transport.kafka_options import KafkaOptions

# A heading, and what was found under it.
Section = tuple[str, list[Finding]]

_MAX_TEXT_BYTES = 512 << 20
_LAGGING_S = 30.0
_SILENT_S = 2 * _LAGGING_S
# Counted from the newest heartbeat, so that a fleet which is down altogether is still reported as a fault.
_GONE_S = 86_400
# `run`, `demo` and `tail --once` leave finished rows. A reinstalled agent leaves its earlier id behind.
_AGENTS = """
SELECT *, dateDiff('second', last_seen, now()) AS silent_s,
    dateDiff('second', last_seen, (SELECT max(last_seen) FROM agents)) AS outlived_s,
    row_number() OVER (PARTITION BY node ORDER BY last_seen DESC) = 1 AS is_latest
FROM agents WHERE state != 'finished' ORDER BY node"""
_BLIND_SPOTS = """
SELECT spot, arraySort(groupUniqArray(job)) AS jobs FROM jobs ARRAY JOIN blind_spots AS spot
WHERE updated_at > (SELECT max(updated_at) FROM jobs) - INTERVAL 1 DAY GROUP BY spot ORDER BY spot"""
_UNWATCHED = "SELECT kind, arraySort(groupArray(name)) AS names FROM unwatched GROUP BY kind ORDER BY kind"
_NOT_WATCHED = {
    "node": "The scheduler lists {}, from where no agent reports. Start `laterank tail` there.",
    "job": "The scheduler runs job {}, of which nothing has come. Run `laterank doctor` on its nodes' files.",
    "stale_list": "The scheduler's list of jobs is over 30 minutes old. Run `laterank inventory` more often.",
}
_INTERVAL = "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
_NOTHING_WRITTEN = (
    "No NCCL data. The plugin writes nothing unless NCCL_PROFILER_PLUGIN names it, NCCL_INSPECTOR_ENABLE=1 "
    f"and {_INTERVAL} are set, and the dump folder exists before the job starts. "
    "A debug log needs NCCL_DEBUG=INFO. `laterank env` prints all of these."
)


class _JobSurvey:
    def __init__(self) -> None:
        self.records, self.log = RecordSurvey(), LogSurvey()
        self.paths: set[str] = set()
        self.refusals: list[str] = []

    def findings(self, now_s: float, sample: float) -> list[Finding]:
        held = [counted(self.records.records, "Inspector record"), counted(self.log.calls, "logged call")]
        found = [Finding("ok", f"{listed(held)} in {counted(len(self.paths), 'file')}.")]
        found += self.records.findings(now_s, sample, self.log.pids) + self.log.findings()
        if self.refusals:
            lines = counted(len(self.refusals), "line")
            found.append(
                Finding("note", f"{lines} will go to `rejects`; the first because {self.refusals[0]}.")
            )
        return found


def _survey(frame: Frame, jobs: dict[str, _JobSurvey]) -> None:
    for chunk, start, end in frame.spans():
        jobs[chunk.job].paths.add(chunk.path)
        if chunk.kind == Inspector.name:
            jobs[chunk.job].records.add(frame.text[start:end])
        elif chunk.kind == DebugLog.name:
            jobs[chunk.job].log.add(frame.text[start:end])
    for refusal in frame.header.refusals:
        jobs[refusal.job].paths.add(refusal.path)
        jobs[refusal.job].refusals.append(refusal.reason)


def check_files(paths: Sequence[Path], options: SourceOptions, now_s: float) -> Iterator[Section]:
    jobs: dict[str, _JobSurvey] = defaultdict(_JobSurvey)
    text_bytes = 0
    with contextlib.closing(Tailer(paths, options, follow=False)) as tailer:
        while not tailer.finished and text_bytes < _MAX_TEXT_BYTES:
            for frame in tailer.poll():
                _survey(frame, jobs)
                text_bytes += len(frame.text)
        files = [
            (file.source.path, file.source.size_bytes, bool(file.origin))
            for file in tailer.known_files.job_of
        ]
        useful = sum(has_nccl for _, _, has_nccl in files)
        found = [
            Finding("ok" if useful else "note", f"{counted(len(files), 'file')}, {useful:,} with NCCL text.")
        ]
        if not tailer.finished:
            found.append(Finding("note", f"Only the first {size(_MAX_TEXT_BYTES)} of text were looked at."))
        found += [Finding("fault", problem) for problem in tailer.known_files.problems(faults=True)]
        found += [Finding("note", problem) for problem in tailer.known_files.problems(faults=False)]
    if empty := [
        Path(path).name for path, size_bytes, _ in files if not size_bytes and host_in_file_name(path)
    ]:
        cause = "no collective has finished since its communicator was made, or all were too small to record"
        found.append(Finding("fault", f"Inspector's file is empty where {cause}: {listed(empty, most=3)}."))
    if any(Path(path).match("nccl_inspector_metrics_*.prom") for path, _, _ in files):
        text = "Inspector writes Prometheus averages in place of records. Unset NCCL_INSPECTOR_PROM_DUMP."
        found.append(Finding("fault", text))
    if not jobs:
        own = f" With --own-files, only lines that name {tailer.node} count." if options.own_files else ""
        found.append(Finding("fault", _NOTHING_WRITTEN + own))
    yield "Files", found
    yield from ((f"Job {name}", job.findings(now_s, options.sample)) for name, job in sorted(jobs.items()))


def check_settings(environ: Mapping[str, str]) -> list[Finding]:
    """Says nothing in a shell that has none of NCCL's logging settings, since it is not a job's."""
    faults = []
    if inspector := any(name.startswith("NCCL_INSPECTOR_") for name in environ):
        folder = environ.get("NCCL_INSPECTOR_DUMP_DIR")
        interval = environ.get(_INTERVAL, "")
        if not environ.get("NCCL_PROFILER_PLUGIN"):
            faults.append("NCCL_PROFILER_PLUGIN is not set, so Inspector is not loaded.")
        if environ.get("NCCL_INSPECTOR_ENABLE") != "1":
            faults.append("NCCL_INSPECTOR_ENABLE is not 1, so Inspector is off.")
        if not interval.isdecimal() or not interval.strip("0"):
            faults.append(f"{_INTERVAL} must be above 0, or no file is written.")
        if folder and not Path(folder).is_dir():
            faults.append(f"The dump folder {folder} does not exist. Create it before the job starts.")
    debug_file, subsystems = environ.get("NCCL_DEBUG_FILE"), environ.get("NCCL_DEBUG_SUBSYS", "INIT").upper()
    if debug_file and not ("%p" in debug_file and "%h" in debug_file):
        faults.append("NCCL_DEBUG_FILE needs %h and %p, or processes overwrite each other's lines.")
    if debug_file and environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        faults.append("NCCL_DEBUG must be INFO for the debug log to name GPUs and transports.")
    if ("INIT" in subsystems or "ALL" in subsystems.lstrip("^").split(",")) == subsystems.startswith("^"):
        faults.append("NCCL_DEBUG_SUBSYS leaves out INIT, so calls cannot be tied to ranks.")
    fine = [Finding("ok", "NCCL's settings agree with each other.")] if inspector or debug_file else []
    notes = [Finding("note", text) for text in hidden_by(environ)] if inspector else []
    return ([Finding("fault", fault) for fault in faults] or fine) + notes


def check_kafka(options: KafkaOptions) -> list[Finding]:
    """Only reads: no topic is created."""
    from confluent_kafka import ConsumerGroupState

    try:
        with admin_client(options) as admin:
            cluster = admin.list_topics(timeout=CONNECT_TIMEOUT_S)
            groups = admin.list_consumer_groups(request_timeout=CONNECT_TIMEOUT_S).result().valid
    except Unavailable as error:
        return [Finding("fault", str(error))]
    prefix = options.topic_prefix
    found = [Finding("ok", f"{options.kafka} answers, with {counted(len(cluster.brokers), 'broker')}.")]
    if f"{prefix}.raw" not in cluster.topics:
        text = f"There is no topic {prefix}.raw: no agent or worker has run here. Check --topic-prefix."
        return [*found, Finding("fault", text)]
    active = {group.group_id for group in groups if group.state != ConsumerGroupState.EMPTY}
    for command in ("stream", "sink"):
        if f"{prefix}.{command}" in active:
            found.append(Finding("ok", f"`laterank {command}` is running."))
        else:
            found.append(Finding("fault", f"No `laterank {command}` is running on these topics. Start one."))
    return found


def check_store(options: StoreOptions) -> list[Finding]:
    try:
        from laterank.store.client import open_store

        with open_store(options) as store:
            (stored,) = store.rows("SELECT uniqExact(job) AS jobs FROM jobs")
            rows, blind, unwatched = map(store.rows, (_AGENTS, _BLIND_SPOTS, _UNWATCHED))
    except ImportError as error:
        return [Finding("note", f"Not checked, as {error.name} is not installed here. Run this on a server.")]
    except LaterankError as error:
        return [Finding("fault", str(error))]
    agents = [row for row in rows if row["silent_s"] <= _SILENT_S or row["is_latest"]]
    gone = [agent["node"] for agent in agents if agent["outlived_s"] > _GONE_S]
    agents = [agent for agent in agents if agent["outlived_s"] <= _GONE_S]
    watched = f", and knows {counted(len(agents), 'agent')}" if agents else ""
    found = [Finding("ok", f"It holds {counted(stored['jobs'], 'job')}{watched}.")]
    for row in blind:
        jobs = listed(map(quoted, row["jobs"]), most=3)
        found.append(Finding("note", f"Job {jobs}: {explained([row['spot']])[0]}"))
    for row in unwatched:
        # A job may have opted out, or not use NCCL.
        text = _NOT_WATCHED[row["kind"]].format(listed(row["names"], most=10))
        found.append(Finding("note" if row["kind"] == "job" else "fault", text))
    if gone:
        text = (
            f"No agent has reported from {listed(gone)} for over a day. Start one, unless that is intended."
        )
        found.append(Finding("note", text))
    for agent in agents:
        node = agent["node"]
        if agent["silent_s"] > _SILENT_S:
            text = f"Nothing has been stored from the agent on {node} for {duration(agent['silent_s'])}."
            remedy = "Check it, the workers and the sink, or start `run --follow` again."
            found.append(Finding("fault", f"{text} {remedy}"))
        elif agent["lag_s"] > _LAGGING_S:
            found.append(Finding("fault", f"The agent on {node} is {duration(agent['lag_s'])} behind."))
        if agent["unreadable_files"]:
            files = counted(agent["unreadable_files"], "file")
            found.append(Finding("fault", f"The agent on {node} cannot read {files}. Its log names them."))
        if agent["lost_bytes"]:
            found.append(
                Finding("note", f"{size(agent['lost_bytes'])} vanished on {node} before being read.")
            )
    return found
