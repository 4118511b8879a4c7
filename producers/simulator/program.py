"""Lays one step out as flat arrays, so that running it costs a few numpy calls for each launch.

A *slot* is one GPU's part in one *operation*. It gives one *record*, or several if it is a group.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from laterank.producers.simulator.channels import place_lanes
from laterank.producers.simulator.cluster import Cluster, Flags, Floats, Ints, Purpose
from laterank.producers.simulator.schedule import Launch, Wait, nominal_work, ordered_launches

OPS = ("AllReduce", "AllGather", "ReduceScatter", "Send", "Recv")
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, SEND, RECV = range(len(OPS))
SCALAR_BYTES = 4
# The communicators whose kernels can run beside the computation.
GRADIENT_PURPOSES = ("data", "replica")

_NVLINK_BYTES_PER_S = 300e9
_NIC_BYTES_PER_S = 45e9
_MESSAGE_BYTES = (2**14, 2**33)


@dataclass(frozen=True)
class Kernel:
    purpose: Purpose
    # A row for each set of GPUs that finish together.
    gpus: Ints
    slots: slice
    records: slice
    wait: Wait


class Program:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        spec = cluster.spec
        # Transfers take their share of the step too.
        self.work_unit_s = spec.step_s / nominal_work(spec) / max(1 + spec.transfer_share, spec.cpu_share)
        self.kernels: list[Kernel] = []
        self._parts: dict[str, list[Ints]] = defaultdict(list)
        self._seconds: dict[str, list[Floats]] = defaultdict(list)
        self.slots = self.operations = self._records = 0
        for launches in ordered_launches(spec):
            self._add(launches)
        whole = {name: np.concatenate(parts) for name, parts in self._parts.items()}
        seconds = {name: np.concatenate(parts) for name, parts in self._seconds.items()}
        del self._parts, self._seconds

        self.slot_gpu: Ints = whole["slot_gpu"]
        self.slot_work: Floats = seconds["slot_work"]
        self.slot_operation: Ints = whole["slot_operation"]

        # By record. A collective's partner is its own slot.
        op, member = whole["op"], whole["member"]
        is_p2p = op >= SEND
        slot_member = np.empty(self.slots, np.int64)
        slot_member[whole["slot"]] = member
        rank, peer = cluster.ranks[member], cluster.ranks[slot_member[whole["partner"]]]
        sender, receiver = np.where(op == SEND, rank, peer), np.where(op == SEND, peer, rank)
        lanes = place_lanes(
            sender, receiver, cluster.nranks[member], cluster.nnodes[member], spec.network_channels
        )
        order = np.lexsort((op, lanes.round, whole["slot"]))
        self.slot: Ints = whole["slot"][order]
        self.partner: Ints = whole["partner"][order]
        self.member: Ints = member[order]
        self.op: Ints = op[order]
        self.bytes: Ints = whole["bytes"][order]
        self.wire_s: Floats = seconds["wire"][order]
        self.latency_s: Floats = seconds["latency"][order]
        self.between_hosts: Flags = whole["between_hosts"][order] > 0
        self.gpu: Ints = self.slot_gpu[self.slot]
        self.first_record: Ints = np.unique(self.slot, return_index=True)[1]
        self.is_p2p: Flags = is_p2p[order]
        self.peer: Ints = np.where(self.is_p2p, peer[order], -1)

        # The first half of a group of collectives shares the low channels. The rest is on higher ones.
        in_slot, slot_size = count_within(self.slot)
        self.gpu_timed: Flags = np.where(self.is_p2p, lanes.gpu_timed[order], in_slot < (slot_size + 1) // 2)
        # Lanes of one launch on the same channels are a batch, and share its start and stop.
        opens_batch = (in_slot == 0) | (np.diff(lanes.first_channel[order], prepend=0) != 0)
        self.first_in_batch: Ints = np.flatnonzero(opens_batch)
        self.batch: Ints = np.cumsum(opens_batch) - 1

        # coll_sn counts each op from 0. p2p_sn counts both directions together, from 1.
        counter = self.member * len(OPS) + np.minimum(self.op, SEND)
        # An all-to-all begins with a Send and a Recv to the rank itself. They are numbered, not written.
        self_lanes = 2 * np.isin(self.member, cluster.member_of.get("expert", [])) * (in_slot == 0)
        numbered = np.repeat(counter, 1 + self_lanes)
        place, stride = (values[np.cumsum(1 + self_lanes) - 1] for values in count_within(numbered))
        self.first_seq: Ints = place + self.is_p2p
        self.seq_stride: Ints = stride

    def through_nics(self, gpus: list[int]) -> Flags:
        """The records whose data passes through a NIC of these GPUs."""
        slow = np.isin(self.slot_gpu, gpus)
        in_ring = np.bincount(self.slot_operation, slow)[self.slot_operation[self.slot]] > 0
        return self.between_hosts & np.where(self.is_p2p, slow[self.slot] | slow[self.partner], in_ring)

    def _add(self, launches: list[Launch]) -> None:
        first = launches[0]
        gpus = np.ascontiguousarray(self.cluster.groups(first.purpose, first.stages))
        slots = self.slots + np.arange(gpus.size).reshape(gpus.shape)
        own_slots, first_record = slice(self.slots, self.slots + gpus.size), self._records
        side = np.searchsorted(first.stages, self.cluster.stage_of[gpus])
        self._parts["slot_gpu"].append(gpus.ravel())
        self._parts["slot_operation"].append(self.operations + np.arange(gpus.size) // gpus.shape[1])
        self._seconds["slot_work"].append(np.array([launch.work for launch in launches])[side].ravel())
        self.slots += gpus.size
        self.operations += len(gpus)
        size = gpus.shape[1]
        if first.purpose == "pipeline":
            for column, launch in enumerate(launches):
                for op, stage in launch.lanes:
                    other = first.stages.index(stage)
                    ends = (gpus[:, column], slots[:, column], gpus[:, other], slots[:, other])
                    self._add_lanes(first, OPS.index(op), ends, peers=1)
        elif first.purpose == "expert":
            for shift in range(1, size):
                for code, others in ((SEND, -shift), (RECV, shift)):
                    ends = (gpus, slots, np.roll(gpus, others, axis=1), np.roll(slots, others, axis=1))
                    self._add_lanes(first, code, ends, peers=size - 1)
        else:
            self._add_collective(first, gpus, slots)
        records = slice(first_record, self._records)
        self.kernels.append(Kernel(first.purpose, gpus, own_slots, records, first.wait))

    def _add_lanes(self, launch: Launch, op: int, ends: tuple[Ints, ...], peers: int) -> None:
        """`ends` holds the GPUs and their slots, then those at the other end."""
        own, slot, other, partner = (array.ravel() for array in ends)
        remote = self.cluster.host_of[own] != self.cluster.host_of[other]
        # The messages to all peers share the GPU's link.
        speed = np.where(remote, _NIC_BYTES_PER_S, _NVLINK_BYTES_PER_S) / peers
        self._add_records(launch, op, own, slot, partner, remote, speed)

    def _add_collective(self, launch: Launch, groups: Ints, slots: Ints) -> None:
        gpus, size = groups.ravel(), groups.shape[1]
        nnodes = self.cluster.nnodes[self.cluster.member_of[launch.purpose][gpus]]
        # A group that has several GPUs in a host uses all their NICs.
        network = np.minimum(_NIC_BYTES_PER_S * size / nnodes, _NVLINK_BYTES_PER_S * 0.8)
        speed = np.where(nnodes > 1, network, _NVLINK_BYTES_PER_S)
        op = OPS.index(launch.op)
        traffic = 2 * (size - 1) / size if op == ALL_REDUCE else size - 1
        self._add_records(launch, op, gpus, slots.ravel(), slots.ravel(), nnodes > 1, speed / traffic)

    def _add_records(
        self, launch: Launch, op: int, gpus: Ints, slot: Ints, partner: Ints, remote: Flags, speed: Floats
    ) -> None:
        """`speed` is the record's size field divided by its transfer time, in bytes per second."""
        member = self.cluster.member_of[launch.purpose][gpus]
        total_bytes = self._size_bytes(launch, op, int(member[0]))
        hops = np.log2(self.cluster.nnodes[member]) if op < SEND else 1.0
        count = self.cluster.spec.grouped if launch.purpose in GRADIENT_PURPOSES else 1
        for place in range(1, count + 1):
            # The members of a group differ in size, and each lasts as long as the whole group.
            size_bytes = total_bytes * place // (count * (count + 1)) * 2
            columns = {"slot": slot, "partner": partner, "member": member, "op": np.full(len(gpus), op)}
            columns["between_hosts"] = remote.astype(np.int64)
            columns["bytes"] = np.full(len(gpus), max(size_bytes, min(total_bytes, _MESSAGE_BYTES[0])))
            for name, values in columns.items():
                self._parts[name].append(values)
            self._records += len(gpus)
            self._seconds["wire"].append(total_bytes / speed)
            self._seconds["latency"].append(8e-6 + 12e-6 * remote * hops)

    def _size_bytes(self, launch: Launch, op: int, member: int) -> int:
        """Equal for all groups of a purpose, as it would be where they hold parts of one model."""
        if not launch.volume:
            return SCALAR_BYTES
        cluster = self.cluster
        members = cluster.member_of[launch.purpose]
        size, nnodes = int(cluster.nranks[member]), int(cluster.nnodes[members[members >= 0]].max())
        nics = size / nnodes if op < SEND else 1
        speed = min(_NIC_BYTES_PER_S * nics, _NVLINK_BYTES_PER_S) if nnodes > 1 else _NVLINK_BYTES_PER_S
        traffic = 1 if launch.purpose == "pipeline" else 2 if op == ALL_REDUCE else size - 1
        wanted = cluster.spec.transfer_share * launch.volume * self.work_unit_s * speed / traffic
        size_bytes = int(min(max(wanted, _MESSAGE_BYTES[0]), _MESSAGE_BYTES[1]))
        # Sizes are round numbers, but not so round that unlike layers get the same.
        spare_bits = size_bytes.bit_length() - (10 if cluster.spec.layer_spread else 3)
        return size_bytes >> spare_bits << spare_bits


def count_within(keys: Ints) -> tuple[Ints, Ints]:
    """For each item, how many with its key come before it, and how many there are."""
    order = np.argsort(keys, kind="stable")
    _, first, counts = np.unique(keys[order], return_index=True, return_counts=True)
    place, total = np.empty_like(keys), np.empty_like(keys)
    place[order] = np.arange(len(keys)) - np.repeat(first, counts)
    total[order] = np.repeat(counts, counts)
    return place, total
