"""The shape of one attempt: its GPUs, communicators and pipeline stages."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import compress
from statistics import median_low

import msgspec
import numpy as np

from laterank.model.bus_bandwidth import bus_factor
from laterank.model.incidents import Suspect
from laterank.stream.columns import Array, Columns, dense_ranks
from laterank.stream.job_facts import P2P_OPS, SYNCHRONOUS_OPS, Series
from laterank.stream.judge.peer_groups import PeerGroups, typical_share
from laterank.stream.judge.pipeline_stages import Lane, pipeline_stages

# A pipeline stage has two neighbours. With more peers, a communicator carries an all-to-all.
_MOST_NEIGHBOURS = 2


def _numbered(keys: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


class Layout(msgspec.Struct, dict=True):
    """Series join at the end, so the numbers of series, GPUs and channels stay valid until `keep`.

    A channel is one op of one communicator. All that is derived is cached until the next change.
    """

    series: list[Series] = []
    # For each communicator with Send and Recv, its (sender, receiver) pairs. None for an all-to-all.
    lanes: dict[str, set[tuple[int, int]] | None] = {}
    revision: int = 0
    # A communicator whose size rests on a single record.
    doubted: str | None = None
    # Whether Send and Recv are too rare to be a part of the steps. They then say nothing of the job's shape.
    sends_are_rare: bool = False

    def changed(self) -> None:
        self.revision += 1
        self.__dict__.clear()

    def keep(self, kept: Array) -> None:
        """Drops the other series. Each GPU's first must be kept, so that the GPUs keep their numbers."""
        bus_ids = {(gpu.process, gpu.slot): gpu.gpu for gpu in self.gpus}
        self.series = list(compress(self.series, kept.tolist()))
        for series in self.series:
            series.gpu = series.gpu or bus_ids.pop((series.process, series.slot), None)
        comms = {series.comm for series in self.series}
        self.lanes = {comm: pairs for comm, pairs in self.lanes.items() if comm in comms}
        self.changed()

    def add_lanes(self, lanes: Iterable[Lane]) -> None:
        touched = set()
        for comm, sender, receiver in lanes:
            pairs = self.lanes.setdefault(comm, set())
            if pairs is not None and (sender, receiver) not in pairs:
                pairs.add((sender, receiver))
                touched.add(comm)
        for comm in touched:
            links = {(min(pair), max(pair)) for pair in self.lanes[comm] or ()}
            ends = np.unique(np.array(list(links)), return_counts=True)[1]
            if ends.max() > _MOST_NEIGHBOURS or any(low == high for low, high in links):
                self.lanes[comm] = None
        if touched:
            self.changed()

    def set_sends_aside(self, are_rare: bool) -> None:
        if are_rare != self.sends_are_rare and self.of_series["p2p"].any():
            self.sends_are_rare = are_rare
            self.changed()

    def add_exchanges(self, series: Array) -> None:
        """Takes series that are known to belong to an all-to-all, even if it has only two ranks."""
        if len(series := series[~self.of_series["exchange"][series]]):
            self.lanes |= dict.fromkeys(self.series[number].comm for number in series.tolist())
            self.changed()

    @cached_property
    def of_series(self) -> Columns:
        every = self.series
        return {
            "gpu": _numbered((each.place.host, each.place.pid, each.slot) for each in every),
            "comm": _numbered(each.comm for each in every),
            "channel": _numbered((each.comm, each.op) for each in every),
            "rank": np.array([each.rank for each in every]),
            "nranks": np.array([each.nranks for each in every]),
            "nnodes": np.array([each.nnodes for each in every]),
            "synchronous": np.array([each.op in SYNCHRONOUS_OPS for each in every]),
            "gathers": np.array([each.op == "AllGather" for each in every]),
            "scatters": np.array([each.op == "ReduceScatter" for each in every]),
            "p2p": np.array([each.op in P2P_OPS for each in every]),
            "exchange": np.array(
                [each.op in P2P_OPS and self.lanes.get(each.comm, ()) is None for each in every]
            ),
            "bus_factor": np.array([bus_factor(each.op, each.nranks) for each in every], float),
        }

    @cached_property
    def gpus(self) -> list[Series]:
        """A series of each GPU, which names it: one with a bus id where there is any."""
        named: dict[int, Series] = {}
        for gpu, series in zip(self.of_series["gpu"].tolist(), self.series, strict=True):
            if gpu not in named or (series.gpu and not named[gpu].gpu):
                named[gpu] = series
        return list(named.values())

    @cached_property
    def host(self) -> Array:
        return _numbered(gpu.place.host for gpu in self.gpus)

    @cached_property
    def holders(self) -> dict[tuple[str, int], int]:
        gpus = self.of_series["gpu"].tolist()
        return {(series.comm, series.rank): gpu for series, gpu in zip(self.series, gpus, strict=True)}

    @cached_property
    def members(self) -> dict[str, list[int]]:
        members: dict[str, list[int]] = {}
        for (comm, _), gpu in self.holders.items():
            members.setdefault(comm, []).append(gpu)
        return members

    @cached_property
    def most_comms(self) -> int:
        """The most communicators that one GPU is in."""
        return int(np.bincount(list(self.holders.values())).max())

    @cached_property
    def groups(self) -> PeerGroups:
        """Peers are the two or more members of a communicator that are in the same pipeline stage."""
        facts, count = self.of_series, len(self.gpus)
        sends = facts["p2p"] & self.sends[facts["gpu"]]
        meets = facts["synchronous"] | (sends & (facts["exchange"] | (self.stage[facts["gpu"]] < 0)))
        comm, gpu = np.divmod(np.unique((facts["comm"] * count + facts["gpu"])[meets]), count)
        group = dense_ranks(comm * (count + 1) + self.stage[gpu] + 1)
        shared = np.bincount(group)[group] > 1
        return PeerGroups(gpu[shared], group[shared], self.host)

    @cached_property
    def typical_share(self) -> float:
        """The quantile of the whole job's typical GPU."""
        return float(typical_share(np.bincount(self.host).max() / len(self.gpus)))

    @cached_property
    def replicas(self) -> Array:
        """For each GPU, the size of its widest group; 1 if it has none."""
        widest, own = self.groups.widest
        replicas = np.ones(len(self.gpus), np.int64)
        replicas[widest.gpu[own]] = np.bincount(widest.group)[widest.group[own]]
        return replicas

    def peers(self, gpu: int) -> Array:
        """The members of the GPU's widest group, itself among them."""
        widest, own = self.groups.widest
        member, group = widest.gpu, widest.group
        return np.union1d(member[np.isin(group, group[own & (member == gpu)])], [gpu])

    @cached_property
    def lacks_peers(self) -> Array:
        """Whether a GPU has no peers, or only some that a slow host would slow with it."""
        gpu, spans_hosts = self.groups.gpu, self.groups.spans_hosts
        lacks: Array = np.bincount(gpu, spans_hosts | (self.host.max() == 0), len(self.gpus)) == 0
        return lacks

    @cached_property
    def leads_its_peers(self) -> Array:
        """Whether a GPU is rank 0 of a communicator that joins it with the peers of its widest group."""
        facts = self.of_series
        size = self.replicas[facts["gpu"]]
        leads: Array = np.bincount(facts["gpu"], (facts["rank"] == 0) & (facts["nranks"] >= size)) > 0
        return leads

    @cached_property
    def neighbours(self) -> tuple[Array, Array]:
        """Each GPU and another that is at the other end of its Sends or Recvs, apart from all-to-alls."""
        ends = (
            (self.holders.get((comm, sender), -1), self.holders.get((comm, receiver), -1))
            for comm, pairs in self.lanes.items()
            for sender, receiver in sorted(pairs or ())
        )
        pairs = np.array([pair for pair in ends if min(pair) >= 0], np.int64).reshape(-1, 2)
        return pairs.ravel(), pairs[:, ::-1].ravel()

    def partners(self, gpu: int) -> Array:
        """The GPU itself, and those that share a communicator with it and are not in its widest group."""
        facts = self.of_series
        gpus = np.unique(facts["gpu"][np.isin(facts["comm"], facts["comm"][facts["gpu"] == gpu])])
        partners: Array = np.union1d(np.setdiff1d(gpus, self.peers(gpu)), [gpu])
        return partners

    @cached_property
    def processes(self) -> dict[tuple[str, int], list[int]]:
        processes: dict[tuple[str, int], list[int]] = {}
        for number, gpu in enumerate(self.gpus):
            processes.setdefault((gpu.place.host, gpu.place.pid), []).append(number)
        return processes

    @cached_property
    def stage(self) -> Array:
        """Each GPU's place in its pipeline, or -1."""
        # Ranks that shard gradients between them hold the same layers. Theirs is an all-to-all of two.
        sharding: dict[int | None, set[str]] = defaultdict(set)
        for at in np.flatnonzero(self.of_series["scatters"]):
            sharding[self.of_series["gpu"][at]].add(self.series[at].comm)
        lanes = [
            (comm, *ends)
            for comm, pairs in self.lanes.items()
            for ends in pairs or ()
            if not set.intersection(*(sharding[self.holders.get((comm, end))] for end in ends))
        ]
        stages = pipeline_stages(lanes, self.holders)
        # Every GPU of a pipelined job is in a stage. Lanes between a few serve something else.
        if self.sends_are_rare or 2 * len(stages) < len(self.gpus):
            stages = {}
        return np.array([stages.get(gpu, -1) for gpu in range(len(self.gpus))])

    @cached_property
    def sends(self) -> Array:
        """Whether each GPU has Send or Recv in its steps."""
        sends: Array = np.bincount(self.of_series["gpu"], self.of_series["p2p"]) > 0
        return np.zeros_like(sends) if self.sends_are_rare else sends

    @cached_property
    def exchanges(self) -> Array:
        """Whether each GPU takes part in an all-to-all."""
        exchanges: Array = np.bincount(self.of_series["gpu"], self.of_series["exchange"]) > 0
        return np.zeros_like(exchanges) if self.sends_are_rare else exchanges

    @cached_property
    def in_ring(self) -> Array:
        """Whether each GPU's Sends and Recvs are those of neither a pipeline nor an all-to-all."""
        in_ring: Array = self.sends & (self.stage < 0) & ~self.exchanges
        return in_ring

    @cached_property
    def across_stages(self) -> Array:
        """By series, whether its collective joins pipeline stages."""
        facts, any_stage = self.of_series, np.zeros(len(self.series), np.int64)
        any_stage[facts["channel"]] = stage = self.stage[facts["gpu"]]
        mixed = np.bincount(facts["channel"], stage != any_stage[facts["channel"]]) > 0
        across: Array = mixed[facts["channel"]] & facts["synchronous"]
        return across

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each communicator's ranks, by the word of most of its series."""
        claims: dict[str, list[int]] = defaultdict(list)
        for series in self.series:
            claims[series.comm].append(series.nranks)
        return {comm: 1 if comm == self.doubted else median_low(each) for comm, each in claims.items()}

    def doubt(self, comm: str | None) -> None:
        """Stops believing in the size of this communicator, and of no other."""
        if comm != self.doubted:
            self.doubted = comm
            for name in ("sizes", "unseen_ranks"):
                self.__dict__.pop(name, None)

    @cached_property
    def unseen_ranks(self) -> int:
        """The fewest GPUs that could fill the empty places in the communicators.

        A missing GPU is taken to be in no more communicators of one size than any GPU that was seen.
        """
        empty: dict[int, list[int]] = defaultdict(list)
        for comm, size in self.sizes.items():
            if size > len(self.members[comm]):
                empty[size].append(size - len(self.members[comm]))
        unseen = 0
        for size, places in empty.items():
            held = Counter(
                gpu for comm, gpus in self.members.items() if self.sizes[comm] == size for gpu in gpus
            )
            unseen = max(unseen, *places, math.ceil(sum(places) / max(held.values())))
        return unseen

    @cached_property
    def sample(self) -> float:
        return min(series.sample for series in self.series)

    def per_gpu(self, series: Array, amounts: Array) -> Array:
        return np.bincount(self.of_series["gpu"][series], amounts, len(self.gpus))

    def name(self, gpu: int) -> str:
        named = self.gpus[gpu]
        return f"{named.place.host} pid {named.place.pid}" + (f" (GPU {named.gpu})" if named.gpu else "")

    def suspect(self, gpu: int, score: float | None = None) -> Suspect:
        named = self.gpus[gpu]
        place = named.place
        return Suspect(host=place.host, node=place.node, pid=place.pid, gpu=named.gpu, score=score)
