"""What the debug logs say about each process: above all, which communicator a pointer stands for."""

import re
from typing import TypeVar

import msgspec
import xxhash

from laterank.formats.limits import MAX_RANKS, BadLine

# From NCCL 2.30.3 the end of a communicator is not logged by default, so the oldest are forgotten.
MAX_COMMS_PER_PROCESS = 4096
_MAX_ENTRIES = 64

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(known: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> _Value:
    """Stores the value, and drops the oldest entry when there are more than `limit`."""
    known.pop(key, None)
    known[key] = value
    if len(known) > limit:
        del known[next(iter(known))]
    return value


class Communicator(msgspec.Struct, array_like=True):
    """A communicator, from its creation to its end. NCCL may then reuse its pointer for another."""

    nranks: int
    rank: int | None = None
    id: str | None = None
    gpu: str | None = None
    device: int | None = None
    # Between the first and the last of its INIT lines.
    starting: bool = False
    # The id comes from the profiler's line. It equals Inspector's, so no later line replaces it.
    profiled: bool = False
    splits: int = 0
    # The number of calls so far, by op.
    calls: dict[str, int] = {}


class Process(msgspec.Struct, array_like=True):
    comms: dict[int, Communicator] = {}
    # Communicators seen in calls but in no INIT line, by pointer and size.
    unbound: dict[int, dict[int, Communicator]] = {}
    # Bus ids by "COMM RANK". They outlive the pointers, for the sake of Inspector records that come later.
    gpus: dict[str, str] = {}
    # For each thread, the pointer that it is initialising, or a profiler's id that still lacks one.
    threads: dict[int, int | str] = {}
    # For each file, the offset of the last line that was applied.
    offsets: dict[int, int] = {}
    # Findings already reported. A process repeats them for every channel.
    reported: dict[str, bool] = {}
    # Its latest line about a communicator's life was about the end of one.
    is_closing: bool = False

    def calls(self) -> int:
        unbound = (comm for sizes in self.unbound.values() for comm in sizes.values())
        return sum(sum(comm.calls.values()) for comm in (*self.comms.values(), *unbound))

    def advance(self, file_id: int, offset: int) -> None:
        remember(self.offsets, file_id, offset, _MAX_ENTRIES)

    def first_time(self, finding: str) -> bool:
        return finding not in self.reported and remember(self.reported, finding, True, _MAX_ENTRIES)

    def caller(self, pointer: int, nranks: int) -> Communicator:
        """The communicator of a call. Another size shows a reused pointer whose INIT lines were lost."""
        comm = self.comms.get(pointer)
        if comm and comm.nranks == nranks:
            comm.starting = False
            return comm
        sizes = self.unbound.get(pointer) or remember(self.unbound, pointer, {}, MAX_COMMS_PER_PROCESS)
        return sizes.get(nranks) or remember(sizes, nranks, Communicator(nranks), _MAX_ENTRIES)

    def current_comm(self, tid: int) -> Communicator | None:
        """The communicator that a line with no pointer is about, if that is certain."""
        only = next(iter(self.comms.values())) if len(self.comms) == 1 and not self.unbound else None
        return self._starting(tid) or only

    def _starting(self, tid: int) -> Communicator | None:
        pointer = self.threads.get(tid)
        comm = self.comms.get(pointer) if isinstance(pointer, int) else None
        return comm if comm and comm.starting else None

    def apply_profiler(self, tid: int, comm_hash: int) -> None:
        short_id = _short_id(f"0x{comm_hash:x}")
        comm = self._starting(tid)
        if comm and not comm.profiled:
            comm.id, comm.profiled = short_id, True
            self._note_gpu(comm)
        else:
            remember(self.threads, tid, short_id, _MAX_ENTRIES)

    def apply_init(self, tid: int, found: re.Match[bytes]) -> Communicator | None:
        """Returns the communicator if the line begins or completes it, and its id is final."""
        line = {name: value.decode() for name, value in found.groupdict().items() if value is not None}
        pointer, rank, nranks = int(line["pointer"], 16), int(line["rank"]), int(line["nranks"])
        if not rank < nranks <= MAX_RANKS:
            raise BadLine(f"rank {rank} of {nranks} is impossible; at most {MAX_RANKS} ranks are supported")
        self.unbound.pop(pointer, None)
        self.is_closing = line.get("step", "Init") != "Init"
        if self.is_closing:
            # A communicator that is finalized or revoked can still be split, or is yet to be destroyed.
            if line["phase"] == "COMPLETE" and line["step"] in ("Destroy", "Abort"):
                self.comms.pop(pointer, None)
            return None
        comm = self.comms.get(pointer)
        if line.get("phase") == "START" or not (
            comm and comm.starting and (comm.rank, comm.nranks) == (rank, nranks)
        ):
            comm = remember(self.comms, pointer, Communicator(nranks, rank), MAX_COMMS_PER_PROCESS)
            if line.get("phase") != "START" and isinstance(waiting := self.threads.get(tid), str):
                comm.id, comm.profiled = waiting, True
        assert comm
        remember(self.threads, tid, pointer, _MAX_ENTRIES)
        comm.starting = line.get("phase") != "COMPLETE"
        comm.id = comm.id or self._identify(line)
        if "device" in line:
            comm.device = int(line["device"])
        if "bus" in line:
            bus = int(line["bus"], 16)
            comm.gpu = f"{bus >> 20:04x}:{bus >> 12 & 0xFF:02x}:{bus >> 4 & 0xFF:02x}.{bus & 0xF:x}"
        self._note_gpu(comm)
        is_root = line.get("phase") == "START" and "parent" not in line
        return comm if is_root or line.get("phase") == "COMPLETE" else None

    def gpu_of(self, comm: str, rank: int) -> str | None:
        if gpu := self.gpus.get(f"{comm} {rank}"):
            return gpu
        buses = set(self.gpus.values())
        return buses.pop() if len(buses) == 1 else None

    def _note_gpu(self, comm: Communicator) -> None:
        if comm.gpu:
            # While all name one GPU, `gpu_of` needs none of them in particular.
            has_one = all(gpu == comm.gpu for gpu in self.gpus.values())
            limit = _MAX_ENTRIES if has_one else MAX_COMMS_PER_PROCESS
            remember(self.gpus, f"{comm.id} {comm.rank}", comm.gpu, limit)

    def _identify(self, line: dict[str, str]) -> str | None:
        if "split_id" in line:
            return _short_id(line["split_id"])
        own_id = _short_id(line["id"]) if "id" in line else None
        parent = self.comms.get(int(line["parent"], 16)) if line.get("parent", "").startswith("0x") else None
        if parent is None or parent.id is None:
            return own_id
        # Before 2.24, and for a shrink, no count is printed; in 2.21 and 2.22 repeated splits share an id.
        parent.splits += 1
        count = int(line.get("splits", 0)) or parent.splits
        lineage = f"{parent.id} {line.get('api')} {count} {line['color']}"
        return f"split-{xxhash.xxh3_64_hexdigest(lineage.encode())[:14]}"


def _short_id(comm_id: str) -> str:
    """Inspector cuts the text of the hash, not its bits."""
    return comm_id[:16]
