"""Parses RAS's reply to STATUS. The forms are those of src/ras/client_support.cc in NCCL 2.24 to 2.30."""

import re
from collections import Counter, defaultdict

from pydantic import BaseModel, ValidationError

from laterank.formats.limits import MAX_GPUS_PER_NODE, MAX_RANKS
from laterank.formats.ras.job_status import JobStatus
from laterank.model.ras_report import Count, Name, Number, RasComm, RasProcess, RasRank

_N = r"(\d{1,18})"
# Under "Job summary": nodes come first and GPUs last, with one or three numbers between.
_TOTALS = re.compile(rf"^\(total\) .*\n *{_N}(?: +\d++){{1,3}} +{_N}$", re.MULTILINE)
_GROUP = re.compile(rf" *{_N} +\d++ +\d++ +[\d-]++ +{_N} +\d++ +[A-Z]++ +[A-Z,]++")
_COMM = re.compile(rf"#{_N}-{_N} \(([0-9a-f]{{16}})\) [A-Z]++")
_PROCESS = re.compile(rf"  Process {_N} on node (\S++) managing GPU")
# Before 2.26 there is one counter for all ops, whose name here is "collective".
_COUNTS = re.compile(r"  Communicator ranks have different (\w++) operation counts")
_LAUNCHED = rf"(?:launched up to operation {_N}|not launched any operations)"
_SEVERAL = re.compile(rf"  \d++ ranks have {_LAUNCHED}")
_RANK = re.compile(
    rf"  Rank {_N}( has {_LAUNCHED})? -- GPU {_N}(?: \(NVML {_N}\))? managed by process {_N} on node (\S++)"
)


class BadReply(ValueError):
    """The message says what is wrong with it."""


class _Status(BaseModel):
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(BaseModel):
    rank: Number
    host: Name
    # -1 where RAS has lost track of the process.
    pid: int
    nvml_dev: Number
    status: _Status = _Status()
    collective_counts: dict[Name, Count] = {}


class _Comm(BaseModel):
    hash: str
    size: int
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Reply(BaseModel):
    communicators: list[_Comm]


def parse_reply(reply: bytes) -> JobStatus:
    try:
        if reply.lstrip().startswith(b"{"):
            status = _from_json(_Reply.model_validate_json(reply))
        else:
            status = _from_text(reply.decode(errors="replace"))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its JSON"
        raise BadReply(f"the reply is wrong at {place}: {problem['msg']}") from None
    if max(status.gpus, status.nodes) > MAX_RANKS:
        raise BadReply(f"the reply counts more than {MAX_RANKS} GPUs or nodes")
    return status


class _Ids:
    """Gives each communicator Inspector's id, with a suffix where several share a hash."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def of(self, hex_hash: str) -> str:
        short = f"0x{hex_hash.removeprefix('0x').lstrip('0') or 0}"[:16]
        self._seen[short] += 1
        return short if self._seen[short] == 1 else f"{short}#{self._seen[short]}"


def _from_json(reply: _Reply) -> JobStatus:
    ids, comms = _Ids(), []
    processes: dict[tuple[str, int], RasProcess] = {}
    unresponsive: dict[RasProcess, None] = {}
    for comm in reply.communicators:
        ranks = []
        for at in (each for each in comm.ranks + comm.missing_ranks if each.pid >= 0):
            if (at.host, at.pid) not in processes:
                processes[at.host, at.pid] = RasProcess(address=at.host, pid=at.pid)
            process = processes[at.host, at.pid]
            ranks.append(
                RasRank(rank=at.rank, process=process, device=at.nvml_dev, counts=at.collective_counts)
            )
            if at.status.unresponsive or at.status.considered_dead:
                unresponsive[process] = None
        comms.append(RasComm(id=ids.of(comm.hash), size=comm.size, ranks=ranks))
    gpus = len({(at.process, at.device) for comm in comms for at in comm.ranks})
    # A size is only a claim, and a hang is charged to every GPU. RAS lists even the ranks that it has lost.
    gpus = max([gpus, *(len(comm.ranks) + len(comm.missing_ranks) for comm in reply.communicators)])
    return JobStatus(gpus, len({host for host, _ in processes}), comms, list(unresponsive), is_complete=True)


def _from_text(text: str) -> JobStatus:
    totals = _TOTALS.search(text)
    # The last heading comes in a message of its own, so without it the reply was cut short.
    if not totals or "\nWarnings\n" not in text:
        raise BadReply("the reply is not a whole status report of NCCL 2.24 or later")
    if max(int(totals[1]), int(totals[2])) > MAX_RANKS:
        raise BadReply(f"the reply claims more than {MAX_RANKS} nodes or GPUs")
    if not int(totals[1]) <= int(totals[2]) <= int(totals[1]) * MAX_GPUS_PER_NODE:
        raise BadReply(f"the reply claims {totals[2]} GPUs, which its {totals[1]} nodes cannot have")
    reader = _TextReader()
    for line in text.splitlines():
        reader.take(line)
    comms, unresponsive = reader.comms(), list(reader.unresponsive)
    is_clean = bool(reader.sizes) and not comms and not unresponsive
    return JobStatus(
        int(totals[2]), int(totals[1]), comms, unresponsive, is_complete=False, is_clean=is_clean
    )


class _TextReader:
    """A count that several ranks share is followed by their names only if they are fewer than half."""

    def __init__(self) -> None:
        # Ranks in a communicator, by the number of its row in the table of groups.
        self.sizes: dict[str, int] = {}
        self.unresponsive: dict[RasProcess, None] = {}
        # Each communicator by its group, number and hash.
        self._ranks: dict[tuple[str, ...], dict[int, RasRank]] = {}
        self._shared: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._comm: tuple[str, ...] = ()
        self._op: str | None = None
        self._count = 0

    def take(self, line: str) -> None:
        if match := _RANK.fullmatch(line):
            self._take_rank(match)
        elif match := _GROUP.fullmatch(line):
            self.sizes[match[1]] = int(match[2])
        elif match := _PROCESS.match(line):
            self.unresponsive[RasProcess(address=match[2], pid=int(match[1]))] = None
        elif (match := _COMM.fullmatch(line)) and match[1] in self.sizes:
            self._comm, self._op = match.groups(), None
            self._ranks.setdefault(self._comm, {})
        elif match := _COUNTS.fullmatch(line):
            self._op = match[1]
        elif (match := _SEVERAL.fullmatch(line)) and self._op:
            self._count = int(match[1] or 0)
            self._shared[self._comm][self._op].append(self._count)

    def _take_rank(self, match: re.Match[str]) -> None:
        if not self._comm:
            return
        rank, has_count, count, cuda_device, nvml_device, pid, address = match.groups()
        process, device = RasProcess(address=address, pid=int(pid)), int(nvml_device or cuda_device)
        at = self._ranks[self._comm].setdefault(
            int(rank), RasRank(rank=int(rank), process=process, device=device)
        )
        if self._op:
            at.counts[self._op] = int(count or 0) if has_count else self._count

    def comms(self) -> list[RasComm]:
        ids, found = _Ids(), []
        for key, ranks in self._ranks.items():
            others = {}
            for op, counts in self._shared[key].items():
                named = {at.counts.get(op) for at in ranks.values()}
                others[op] = [count for count in counts if count not in named]
            found.append(
                RasComm(id=ids.of(key[2]), size=self.sizes[key[0]], ranks=list(ranks.values()), others=others)
            )
        return found
