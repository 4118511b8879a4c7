"""Hangs, from the watchdog's lines and from dumps to the finding."""

import random

import pytest

from laterank.model.hang_facts import Fault, Member, Position, Standing, When, Who
from laterank.stream.hangs.directory import Directory
from laterank.stream.hangs.reasoning import explain
from laterank.stream.hangs.waiting import Waiting
from tests.support.hangs import blamed, dump, entry, explained, facts_of, init, timeout, timeouts

PAIRS = {"0": range(4), "1": [0, 1], "2": [2, 3]}


def in_group(number, members, *ranks, **fields):
    group = f"PG ID 1 PG GUID {number}(tp)"
    return "".join(timeout(rank, group=group, group_rank=members.index(rank), **fields) for rank in ranks)


def test_the_waiting_is_followed_across_groups_and_counters_are_compared_within_one():
    comms = init(range(8)) + init([0, 1, 2, 3], "0xa") + init([4, 5, 6, 7], "0xb") + init([0, 4], "0xc")
    log = in_group(1, [4, 5, 6, 7], 4, 5, 6, seq=900) + in_group(3, [0, 4], 0, seq=7)
    assert blamed(explained(comms + log + in_group(2, [0, 1, 2, 3], 1, 2, 3, seq=5))) == (
        "stalled",
        "silent",
        [7],
    )


def test_ranks_outside_the_group_that_timed_out_are_not_called_silent():
    comms = init(range(8)) + init([0, 1, 2, 3], "0xa")
    assert blamed(explained(comms + in_group(1, [0, 1, 2, 3], 0, 1, 3)))[2] == [2]
    # Without INIT lines the spacing of the others shows who is missing.
    assert blamed(explained(in_group(1, [1, 3, 5, 7], 1, 3, 7) + timeouts(0, 2, 4, 6)))[2] == [5]


def test_a_group_that_could_be_either_of_two_communicators_names_nobody():
    comms = init(range(8)) + init([0, 1], "0xa") + init([0, 4], "0xb")
    assert blamed(explained(comms + in_group(3, [0, 4], 0))) == ("stalled", "unknown", [])


def test_pytorch_2_3_gives_different_groups_one_number():
    log = [timeout(rank, group="PG 1", group_rank=rank % 2, seq=9 + rank // 2) for rank in (0, 1, 3)]
    assert blamed(explained("".join(log))) == ("stalled", "silent", [2])


def test_a_host_whose_output_is_not_in_the_input_is_asked_for():
    for logs in ([timeouts(8, 9, 10, 11)], [init(range(8)), timeouts(0, 1, 2, 3)]):
        found = explained(*logs)
        assert found.culprits == [] and "Add the logs or dumps of the other hosts" in found.missing[0]
    # Output that two hosts share is the whole job's.
    assert blamed(explained(init(range(12)), timeouts(*range(8))))[2] == [8, 9, 10, 11]


@pytest.mark.parametrize(
    "report",
    [
        "\t     [2] finished collective #8, but didn't join collective #9 (count from 1)\n",
        "\t - To our best knowledge, ranks [2] are the lagging ranks that caused this timeout. "
        "They never joined any collectives\n",
        "[rank0]: RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 2000 ms\n",
        "[rank2]:[E ProcessGroupNCCL.cpp:1] [PG 0 Rank 2] Heartbeat monitor timed out! Process will be\n",
    ],
)
def test_other_reports_pick_the_culprit_from_the_silent(report):
    assert blamed(explained(init(range(4)) + timeout(0) + report))[2] == [2]


def test_a_rank_that_is_told_to_dump_shows_that_it_never_came():
    told = "[rank2]:[E ProcessGroupNCCL.cpp:1] [PG 0 Rank 2] Received a global timeout from another rank. "
    told += "Last enqueued NCCL work: 8, last completed NCCL work: 8.\n"
    assert blamed(explained(init(range(4)) + timeouts(0, 1, 3) + told)) == ("stalled", "absent", [2])
    assert blamed(explained(init(range(4)) + timeouts(0, 1) + told))[2] == [2, 3]


def test_a_counter_that_the_files_end_cuts_short_is_not_believed():
    log = "".join(
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG 0 Rank {rank}] Received a dump signal from rank 6. "
        "Last enqueued NCCL work: 5031, last completed NCCL work: 5030.\n"
        for rank in range(4)
    )
    assert explained(log.removesuffix("30.\n")).culprits == []


@pytest.mark.parametrize("width", [80, 100, 120, 160])
def test_lines_that_a_terminal_has_wrapped(width):
    lines = timeouts(*range(9), 10, 11).splitlines()
    text = "".join(
        line[start : start + width] + "\n" for line in lines for start in range(0, len(line), width)
    )
    assert blamed(explained(text))[2] == [9]


def test_two_ranks_that_differ_are_both_named():
    assert blamed(explained(timeout(0, size=8) + timeout(1, size=9))) == ("stalled", "mismatch", [0, 1])
    # An AlltoAll may pass any sizes.
    uneven = "".join(timeout(rank, op="ALLTOALL_BASE", size=rank) for rank in range(4))
    assert blamed(explained(init(range(4)) + uneven)) == ("stalled", "inside", [])


def test_ranks_that_call_different_ops_are_not_said_to_wait_in_one_of_them():
    found = explained(init(range(4)) + timeouts(0, 1) + timeouts(2, 3, op="BROADCAST"))
    assert blamed(found) == ("stalled", "mismatch", [])
    assert found.details == ["Ranks 0 to 3 wait in collective 9."]


def dumps_of(*entries):
    groups = [{name: of for name, of in PAIRS.items() if rank in of} for rank in range(4)]
    return {rank: dump(own, groups[rank]) for rank, own in enumerate(entries) if own is not None}


def waiting(seq, **fields):
    return entry(seq, state="scheduled", **fields)


def send(peer, state="scheduled", op="send", number=1):
    name = f"nccl:{op} 0{'->' if op == 'send' else '<-'}{peer}"
    return entry(0, name, state=state, is_p2p=True, p2p_seq_id=number)


@pytest.mark.parametrize(
    ("dumps", "finding"),
    [
        (dumps_of([waiting(2)], [waiting(2)], [waiting(1, group="2")], [entry(1)]), ("absent", [3])),
        (dumps_of([waiting(2)], [waiting(2)], [waiting(1, group="2")], None), ("silent", [3])),
        (dumps_of([send(1)], [send(2, op="recv")], [], [send(2)]), ("absent", [2])),
        (
            dumps_of([waiting(2)], [entry(2), waiting(3)], [entry(2), waiting(3)], [entry(2)]),
            ("behind", [0, 3]),
        ),
        (dumps_of(*([[entry(2, state="started")]] * 3), [waiting(2)]), ("absent", [3])),
        (dumps_of([waiting(2)], [waiting(2)], *([[waiting(5, group="2")]] * 2)), ("inside", [2, 3])),
        (
            dumps_of([waiting(2)], [waiting(2)], [waiting(2)], [waiting(2, input_dtypes=["Half"])]),
            ("mismatch", [3]),
        ),
        (
            dumps_of([send(1, op="recv")], [send(0, op="recv")], [waiting(1)], [waiting(1)]),
            ("deadlock", [0, 1]),
        ),
    ],
)
def test_dumps(dumps, finding):
    assert blamed(explained(dumps=dumps))[1:] == finding


def test_dumps_of_a_job_in_which_nobody_waits_show_no_hang():
    # The Sends of a batch are never marked as completed.
    batch = [send(1), entry(0, "nccl:coalesced", p2p_seq_id=1), entry(1)]
    assert explained(dumps=dumps_of(batch, batch, [entry(1)], [entry(1)])) is None


def test_the_logs_say_where_a_rank_in_the_dumps_runs():
    [culprit] = explained(init(range(4)), dumps=dumps_of(*([[waiting(2)]] * 3), [entry(1)])).culprits
    assert (culprit.rank, culprit.host, culprit.pid, culprit.gpu) == (3, "gpu-01", 4103, "0000:4b:00.0")


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_stop_anywhere_in_a_grid_are_found_exactly(seed):
    """Every rank runs the same steps over the grid's rows, its columns and all of it, until it must wait."""
    rng = random.Random(seed)
    width, height = rng.choice((2, 4, 8)), rng.choice((2, 3, 4))
    size = width * height
    groups = {"0": range(size)} | {str(1 + y): range(y * width, (y + 1) * width) for y in range(height)}
    groups |= {str(100 + x): range(x, size, width) for x in range(width)}
    steps = rng.choices(range(3), k=12)
    stop_at = rng.randrange(12)
    culprits = sorted(rng.sample(range(size), rng.choice((1, 2))))
    entries, stuck = {rank: [] for rank in range(size)}, set()
    for step, kind in enumerate([*steps, 0]):
        absent = stuck | set(culprits if step >= stop_at else [])
        for rank in set(range(size)) - set(culprits if step >= stop_at else []):
            group = ("0", str(1 + rank // width), str(100 + rank % width))[kind]
            seq = 1 + sum(each["process_group"][0] == group for each in entries[rank])
            is_stuck = bool(absent.intersection(groups[group]))
            entries[rank].append(entry(seq, group=group, state="scheduled" if is_stuck else "completed"))
            stuck |= {rank} if is_stuck else set()
    dumps = {r: dump(own, {n: of for n, of in groups.items() if r in of}) for r, own in entries.items()}
    named = blamed(explained(dumps=dumps))[2]
    # Where one culprit's peers are all held up by the other, nobody has reached a collective with it.
    assert named and set(named) <= set(culprits)


def test_counts_by_op_name_a_rank_only_once_the_job_is_known_to_stand_still():
    whos = [Who(None, "a", pid) for pid in range(1, 5)]
    facts = [Member(who, When(0), "0x1", rank, 4) for rank, who in enumerate(whos)]
    facts += [
        Standing(who, When(0), "ras", (Position("0x1", 8 + (who.pid != 3), op="AllReduce"),)) for who in whos
    ]
    assert explain(facts) is None
    assert blamed(explain(facts, stalled=True)) == ("stalled", "absent", [2])
    assert blamed(explain([*facts, Fault(whos[0], When(0), "dead")], stalled=True)) == (
        "stalled",
        "dead",
        [0],
    )


def test_a_rank_near_the_limit_does_not_make_a_million_entries():
    facts = facts_of(timeouts(0, 1, 3, 2**20 - 2))
    directory = Directory(facts)
    found = Waiting([each for each in facts if isinstance(each, Standing)], [], directory).explain()
    assert len(directory.by_rank) < 30
    assert blamed(found) == ("stalled", "silent", [2])
    assert "from only 4 ranks" in found.missing[0]


def test_a_rank_that_lost_its_connection_to_one_that_timed_out_is_not_silent():
    def closed(*ranks):
        return "".join(f"[rank{rank}]: RuntimeError: [gloo/transport/tcp/pair.cc:1] x\n" for rank in ranks)

    assert blamed(explained(timeouts(0, 3) + closed(1)))[2] == [2]
    gloo_timeout = "[rank0]: RuntimeError: Timed out waiting 5000ms for recv operation to complete\n"
    assert blamed(explained(init(range(4)) + gloo_timeout + closed(1, 3)))[2] == [2]
    # It came back too late.
    assert blamed(explained(timeouts(0, 1, 3) + closed(2)))[2] == [2]


def test_gloos_dumps_with_one_missing_blame_no_rank_that_may_wait_for_it():
    """Each step is a row's AllReduce, and then a column's. Rank 2 stops after its first."""
    calls = {0: "1313", 1: "1414", 2: "23", 3: "242"}

    def without(*lost):
        dumps = {}
        for rank in calls.keys() - set(lost):
            groups = calls[rank]
            own = [entry(at // 2 + 1, "gloo:all_reduce", group) for at, group in enumerate(groups)]
            dumps[rank] = dump([entry(1, "gloo:barrier"), *own], dict.fromkeys(f"0{groups}", ()))
        return explained(dumps=dumps)

    assert blamed(without())[2] == [2]
    assert blamed(without(2))[2] == [] and "may be holding up rank 3" in without(2).missing[0]


def test_a_rank_whose_dump_is_missing_is_named_with_that_doubt():
    found = explained(dumps=dumps_of([waiting(2)], None, [entry(1)], [waiting(2)]))
    assert blamed(found)[2] == [1, 2] and found.missing[0].startswith("No dump is from rank 1.")
