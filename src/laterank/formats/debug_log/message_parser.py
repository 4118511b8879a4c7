"""What the messages other than calls mean: communicators, events and topology."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec

from laterank.formats.columnar.arrow_rows import RareRows, when_of
from laterank.formats.debug_log import grammar
from laterank.formats.debug_log.processes import Communicator, Process
from laterank.formats.inspector.plugin_versions import NO_DUMP_DIR
from laterank.formats.job_output import warning_meanings
from laterank.formats.job_output.report_parser import read_report
from laterank.formats.limits import MAX_RANKS, BadLine
from laterank.model.hang_facts import Address, Fault, Member, When, Who

_MESSAGES = {name: re.compile(pattern) for name, pattern in (grammar.FIXED_END | grammar.OPEN_END).items()}
_TREE = re.compile(rb"\[(\d+)\] (-?\d+)/(-?\d+)/(-?\d+)->(\d+)->(-?\d+)")
_OLD_TREE = re.compile(rb"\[(\d+)\] (-?\d+)->(\d+)->(-?\d+)/(-?\d+)/(-?\d+)")
# Up to 2.28 NCCL cuts a line at 1024 bytes, its prefix included. A list this long may end in half a number.
_MAYBE_CUT_BYTES = 800
_UNKNOWN = "the line is damaged, or comes from a newer agent"


class Message(msgspec.Struct, frozen=True):
    """One message of a known process."""

    process: Process
    tid: int
    text: bytes
    # The columns that its rows share.
    origin: dict[str, Any]
    rare: RareRows

    @property
    def when(self) -> When:
        return when_of(self.origin)

    def who(self, gpu: str | None = None, device: int | None = None) -> Who:
        return Who(None, self.origin["host"], self.origin["pid"], gpu, self.origin["node"], device)

    def event(self, kind: str, **detail: Any) -> None:
        self.rare.event(self.origin, kind, self.text.decode(errors="replace"), detail)

    def event_once(self, kind: str, **detail: Any) -> None:
        if self.process.first_time(f"{kind} {detail}"):
            self.event(kind, **detail)

    def edges(
        self, kind: str, edges: list[tuple[int, int, int]], comm: Communicator | None, **more: Any
    ) -> None:
        """Edges are (channel, rank, peer)."""
        highest = max((max(edge[1:]) for edge in edges), default=0)
        if highest >= MAX_RANKS:
            raise BadLine(f"rank {highest} is impossible; at most {MAX_RANKS} ranks are supported")
        origin = self.origin | more | {"comm": comm.id if comm and highest < comm.nranks else None}
        for edge in dict.fromkeys(edges):
            self.rare.edge(origin, kind, *edge)


def read_warning(message: Message) -> None:
    meaning = warning_meanings.read_warning(message.text.decode(errors="replace"))
    detail = {name: value for name, value in meaning._asdict().items() if name not in ("fault", "words")}
    message.event("warning", **detail)
    # Connections break as a matter of course while a job shuts down.
    if meaning.fault and not (meaning.fault == "peer_gone" and message.process.is_closing):
        gpus = {comm.gpu for comm in message.process.comms.values()}
        who = message.who(gpus.pop() if len(gpus) == 1 else None)
        fault = Fault(
            who, message.when, meaning.fault, meaning.words, meaning.peer, "warned", message.process.calls()
        )
        message.rare.fact(message.origin, fault)


def read_info(message: Message) -> None:
    _apply(*_recognise(message.text), message)


@lru_cache(1 << 10)
def _recognise(text: bytes) -> tuple[str, re.Match[bytes]]:
    """Cached, because the ranks of a job write many of the same messages."""
    for name, pattern in _MESSAGES.items():
        if found := pattern.fullmatch(text):
            return name, found
    raise BadLine(_UNKNOWN)


def read_bare(text: bytes, origin: dict[str, Any], time_zone: str, rare: RareRows) -> None:
    """A message with no NCCL prefix: the version, or a report of PyTorch or a launcher."""
    if version := _MESSAGES["version"].fullmatch(text):
        rare.event(origin, "version", text.decode(), _words(version))
        return
    if not read_report(text, origin, time_zone, rare):
        raise BadLine(_UNKNOWN)


def _words(found: re.Match[bytes]) -> dict[str, str]:
    return {name: value.decode() for name, value in found.groupdict().items() if value}


def _apply(name: str, found: re.Match[bytes], message: Message) -> None:
    process = message.process
    match name:
        case "init" | "layout":
            if comm := process.apply_init(message.tid, found):
                who, origin = message.who(comm.gpu, comm.device), message.origin
                member = Member(
                    who, message.when, comm.id, comm.rank, comm.nranks, origin["cluster"], origin["labels"]
                )
                message.rare.fact(origin, member)
            elif process.is_closing and not process.comms and found["step"] == b"Destroy":
                message.event_once("shutdown")
        case "address":
            _read_address(found, message)
        case "provider":
            message.event_once("transport", **_words(found))
            if found["provider"] in (b"tcp", b"sockets"):
                process.first_time("libfabric on TCP")
                process.first_time("on sockets")
                message.event_once("socket_fallback", evidence="network")
        case "profiler":
            process.apply_profiler(message.tid, int(found["hash"]))
        case "no_dump_dir":
            message.rare.event(message.origin, "setting", NO_DUMP_DIR, {"cause": name})
        case "version":
            message.event_once("version", **_words(found))
        case "peer_dead" | "keep_alive":
            read_warning(message)
        case "ring_order" | "ring" | "trees" | "old_trees":
            comm = _comm_of(found, message)
            message.edges("tree" if "trees" in name else "ring", _EDGES[name](found, comm), comm)
        case "link":
            _read_link(found, message)
        case "devices":
            message.event_once("transport", devices=re.findall(r"\]([^:]+)", found["devices"].decode()))
            _read_address(found, message)
        case "network":
            message.event_once("transport", network=found["net"].decode())
            if found["net"] == b"Socket":
                process.first_time("on sockets")
                message.event_once("socket_fallback", evidence="network")
        case "no_ib":
            process.first_time("on sockets")
            message.event_once("socket_fallback", evidence="no_device")
        # Sockets never have GPUDirect, and saying so would point at the wrong remedy.
        case "gdr_disabled" if found["net"] != b"Socket" and "on sockets" not in process.reported:
            message.event_once("gdr_off", evidence="disabled")
        case "rings_connected" if found["gdr"] == b"0" and "on sockets" not in process.reported:
            message.event_once("gdr_off", evidence="rings")


def _read_address(found: re.Match[bytes], message: Message) -> None:
    """Warnings name their peer by this address."""
    address = found["address"].decode()
    if address not in ("127.0.0.1", "::1") and message.process.first_time(f"address {address}"):
        message.event("address", address=address)
        message.rare.fact(
            message.origin,
            Address(Who(host=message.origin["host"], node=message.origin["node"]), message.when, address),
        )


def _comm_of(found: re.Match[bytes], message: Message) -> Communicator | None:
    """Only RCCL names the communicator in a line about the topology."""
    pointer = found.groupdict().get("pointer")
    return (
        message.process.comms.get(int(pointer, 16)) if pointer else message.process.current_comm(message.tid)
    )


def _read_link(found: re.Match[bytes], message: Message) -> None:
    transport = found["transport"].decode()
    comm, net = _comm_of(found, message), found["net"]
    edge = int(found["channel"]), int(found["rank"]), int(found["peer"])
    message.edges("link", [edge], comm, transport=transport, gdr=bool(found["gdr"]) if net else None)
    message.event_once("transport", transport="/".join(transport.split("/")[:2]))
    if net == b"Socket" or (net and "libfabric on TCP" in message.process.reported):
        message.process.first_time("on sockets")
        message.event_once("socket_fallback", evidence="link")
    elif net and not found["gdr"]:
        message.event_once("gdr_off", evidence="link")


def _ring_order(found: re.Match[bytes], comm: Communicator | None) -> list[tuple[int, int, int]]:
    ranks = [int(rank) for rank in found["ranks"].split()]
    if comm and len(ranks) == comm.nranks and sorted(ranks) == list(range(len(ranks))):
        ranks.append(ranks[0])
    elif len(found[0]) > _MAYBE_CUT_BYTES:
        ranks.pop()
    return [(int(found["channel"]), rank, peer) for rank, peer in pairwise(ranks) if rank != peer]


def _ring(found: re.Match[bytes], _: Communicator | None) -> list[tuple[int, int, int]]:
    channel, previous, rank, following = map(int, found.group("channel", "previous", "rank", "next"))
    return [(channel, previous, rank), (channel, rank, following)] if rank != following else []


def _trees(found: re.Match[bytes], _: Communicator | None) -> list[tuple[int, int, int]]:
    """Each edge leads from a child to its parent."""
    trees = [tuple(map(int, tree)) for tree in _TREE.findall(found["trees"])]
    if len(found[0]) > _MAYBE_CUT_BYTES and found.end("trees") == found.end():
        trees[-1] = (*trees[-1][:-1], -1)
    edges = []
    for channel, *children, rank, parent in trees:
        edges += [(channel, child, rank) for child in children] + [(channel, rank, parent)]
    return [edge for edge in edges if min(edge) >= 0]


def _old_trees(found: re.Match[bytes], _: Communicator | None) -> list[tuple[int, int, int]]:
    edges = []
    for tree in _OLD_TREE.findall(found["trees"]):
        channel, parent, rank, *children = map(int, tree)
        edges += [(channel, child, rank) for child in children] + [(channel, rank, parent)]
    return [edge for edge in edges if min(edge) >= 0]


_EDGES = {"ring_order": _ring_order, "ring": _ring, "trees": _trees, "old_trees": _old_trees}
