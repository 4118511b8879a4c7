"""Finds the processes that wrote the files in /proc, to learn their job and whether they are alive."""

import os
import pwd
import re
import socket
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from laterank.producers.disk import Disk
from laterank.producers.identity.names import short_host

# The host and pid in the data, which in a container are the container's.
Writer = tuple[str, int]

_KERNEL_THREAD = 0x00200000
# Linux gives the first pid namespace this fixed name. Only from there is every process visible.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
# Start times are coarse, and a file server's clock is not this machine's.
_START_SLACK_S = 2.0
_HUNG_AFTER_S = 2.0
# Threads that CUDA's driver, NCCL and PyTorch's NCCL backend start. Any user may read their names.
_GPU_THREADS = ("cuda", "NCCL", "pt_nccl")
# The kubelet's folder for a pod's logs. Jobs and JobSets add a random suffix to the host name of their pods.
_POD_FOLDER = re.compile(r"[^_]+_(([^_]+?)(?:-[a-z0-9]{5})?)_([0-9a-f-]+)")
# A line of /proc/PID/cgroup: version 1 names the controller, and version 2 names none.
_FREEZER_GROUP = re.compile(r"^\d+:(freezer|):/+(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    # With the pid, this identifies one process, even if the pid is reused.
    start_ticks: int


@dataclass(frozen=True)
class Owner:
    cgroup: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The file that a writer's lines were read from."""

    name: str = ""
    # Known for a container's log.
    pod_uid: str | None = None
    # It is on this machine's own disk and has no other writer, so that one runs here whatever its host name.
    is_local: bool = False


class ProcessTable:
    def __init__(
        self,
        node: str | None,
        proc: Path = Path("/proc"),
        hostname: str | None = None,
        pod_logs: Path = Path("/var/log/pods"),
        cgroups: Path = Path("/sys/fs/cgroup"),
    ) -> None:
        self._proc, self._pod_logs, self._cgroups = proc, pod_logs, cgroups
        self._guard = Disk([str(proc)], _HUNG_AFTER_S)
        self.hostname = short_host(hostname or socket.gethostname())
        self._local_hosts = {self.hostname, short_host(node or self.hostname)}
        # The pid that each process in a container knows itself by; None for the others.
        self._inner_pids: dict[int, int | None] = {}
        self._by_inner_pid: dict[int, list[int]] = {}
        self._listed_at_s: float | None = None

    def guess(self, writer: Writer, wrote_at_s: float, now_s: float, source: Source) -> Process | None:
        """The one live process with the writer's host name and pid, which is enough to label its lines."""
        named = self._live(self._named(writer, now_s, source), wrote_at_s, now_s)
        return named[0] if len(named) == 1 else self.find(writer, wrote_at_s, now_s, source)

    def find(
        self, writer: Writer, wrote_at_s: float, now_s: float, source: Source, *, is_writing: bool = False
    ) -> Process | None:
        """The live process that is shown to be this writer.

        An equal pid shows nothing: a daemon, a sidecar or another job's container can have it too. It must
        also have the file open for writing, or use a GPU, or be the only one that can be writing now.
        """
        named = self._live(self._named(writer, now_s, source), wrote_at_s, now_s)
        alike = named or self._live(self._by_inner_pid.get(writer[1], []), wrote_at_s, now_s)
        likely = alike if named or (is_writing and source.is_local) else []
        shown = (
            [process for process in alike if self._writes_to(process.pid, source.name)]
            or [process for process in likely if self._uses_gpu(process.pid)]
            or (likely if is_writing else [])
        )
        return shown[0] if len(shown) == 1 else None

    def is_alive(self, process: Process) -> bool:
        now = self._read(process.pid)
        return now is not None and now.start_ticks == process.start_ticks

    def is_suspended(self, pid: int) -> bool:
        """By a signal, or by its cgroup's freezer, which Slurm uses and the process's state does not show."""
        if self._text(pid, "stat").rpartition(") ")[2].startswith("T"):
            return True
        for controller, group in _FREEZER_GROUP.findall(self._text(pid, "cgroup")):
            path = self._cgroups / controller / group / ("freezer.state" if controller else "cgroup.events")
            with suppress(OSError):
                if {"FROZEN", "frozen 1"}.intersection(path.read_text().splitlines()):
                    return True
        return False

    def is_surely_gone(self, writer: Writer, wrote_at_s: float, now_s: float) -> bool:
        """For a writer that was never found: it was this machine's, and nothing can be hiding it."""
        host, pid = writer
        try:
            sees_all = str((self._proc / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
        except OSError:
            return False
        # With hidepid, pid 1 is hidden like every other user's process.
        if host != self.hostname or not sees_all or not self._text(1, "stat"):
            return False
        return not self._live([pid, *self._by_inner_pid.get(pid, [])], wrote_at_s, now_s)

    def owner(self, process: Process) -> Owner:
        labels = {}
        if uids := self._status(process.pid, "Uid"):
            try:
                labels["user"] = pwd.getpwuid(int(uids[0])).pw_name
            except KeyError:
                labels["user"] = uids[0]
        if account := self._variable(process.pid, "SLURM_JOB_ACCOUNT"):
            labels["account"] = account
        return Owner(self._text(process.pid, "cgroup"), labels)

    def library(self, process: Process) -> str | None:
        """The path of the NCCL library that it has loaded, where its memory map may be read."""
        paths = (line.split(maxsplit=5)[-1] for line in self._text(process.pid, "maps").splitlines())
        return next((path for path in paths if "/libnccl.so" in path or "/librccl.so" in path), None)

    def _list(self, now_s: float) -> None:
        if now_s == self._listed_at_s:
            return
        self._listed_at_s = now_s
        try:
            pids = [int(entry.name) for entry in os.scandir(self._proc) if entry.name.isdigit()]
        except OSError:
            pids = []
        known, self._inner_pids, self._by_inner_pid = self._inner_pids, {}, {}
        for pid in pids:
            if pid in known:
                inner = known[pid]
            else:
                chain = self._status(pid, "NSpid")
                inner = int(chain[-1]) if len(chain) > 1 else None
            self._inner_pids[pid] = inner
            if inner is not None:
                self._by_inner_pid.setdefault(inner, []).append(pid)

    def _named(self, writer: Writer, now_s: float, source: Source) -> list[int]:
        """The processes that have the writer's pid, on a host or in a container of its name."""
        host, pid = writer
        self._list(now_s)
        nested = self._by_inner_pid.get(pid, [])
        pods = [source.pod_uid] if source.pod_uid else self._pods_named(host) if nested else []
        found = [outer for outer in nested if self._is_in(outer, host, pods)]
        return found or ([pid, *nested] if host in self._local_hosts else [])

    def _pods_named(self, host: str) -> list[str]:
        """Their uids. Unlike a process's environment, these folders' names can be read without its user."""
        try:
            folders = [_POD_FOLDER.fullmatch(folder.name) for folder in self._pod_logs.iterdir()]
        except OSError:
            return []
        return [folder[3] for folder in folders if folder and host in (short_host(folder[1]), folder[2])]

    def _is_in(self, pid: int, host: str, pod_uids: list[str]) -> bool:
        if pod_uids:
            cgroup = self._text(pid, "cgroup").replace("_", "-")
            return any(uid in cgroup for uid in pod_uids)
        hostname = self._variable(pid, "HOSTNAME")
        return hostname is not None and short_host(hostname) == host

    def _live(self, pids: list[int], wrote_at_s: float, now_s: float) -> list[Process]:
        # /proc also answers for the id of a thread.
        pids = [pid for pid in pids if self._status(pid, "Tgid") == [str(pid)]]
        # A process that started after the file's last write has only inherited the pid.
        least_age_s = now_s - wrote_at_s - _START_SLACK_S
        return [each for each in map(self._read, pids) if each and self._age_s(each) >= least_age_s]

    def _writes_to(self, pid: int, name: str) -> bool:
        """By the name alone, since a container has other paths, and a stat can hang on a dead mount."""
        for link in self._entries(pid, "fd"):
            with suppress(OSError):
                if link.readlink().name == name and link.lstat().st_mode & stat.S_IWUSR:
                    return True
        return False

    def _uses_gpu(self, pid: int) -> bool:
        threads = self._entries(pid, "task")
        return any(self._text(pid, f"task/{each.name}/comm").startswith(_GPU_THREADS) for each in threads)

    def _entries(self, pid: int, folder: str) -> list[Path]:
        try:
            return list((self._proc / str(pid) / folder).iterdir())
        except OSError:
            return []

    def _read(self, pid: int) -> Process | None:
        before, _, after = self._text(pid, "stat").rpartition(") ")
        fields = after.split()
        if len(fields) < 20 or fields[0] in "ZX" or int(fields[6]) & _KERNEL_THREAD:
            return None
        return Process(pid, before.partition("(")[2], int(fields[19]))

    def _age_s(self, process: Process) -> float:
        uptime_s = float((self._proc / "uptime").read_text().split()[0])
        return uptime_s - process.start_ticks / os.sysconf("SC_CLK_TCK")

    def _status(self, pid: int, key: str) -> list[str]:
        return self._text(pid, "status").partition(f"\n{key}:")[2].partition("\n")[0].split()

    def _variable(self, pid: int, name: str) -> str | None:
        return f"\0{self._text(pid, 'environ')}".partition(f"\0{name}=")[2].partition("\0")[0][:256] or None

    def _text(self, pid: int, name: str) -> str:
        path = self._proc / str(pid) / name
        data: list[bytes] = []
        try:
            # These two wait for the process's memory lock, which a hung GPU driver can hold forever.
            if name in ("environ", "maps"):
                self._guard.supervise(lambda: data.append(self._guard.call(str(path), path.read_bytes)))
            else:
                data.append(path.read_bytes())
            return b"".join(data).decode(errors="replace")
        except OSError:
            return ""
