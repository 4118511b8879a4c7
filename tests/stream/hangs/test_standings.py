"""Where each rank stood."""

from laterank.model.hang_facts import Position, Standing, When, Who
from laterank.stream.hangs.reasoning import explain
from tests.support.hangs import dump, entry, explained, init, timeout, timeouts, torchrun_entry


def stood(found):
    return [("*" * group.is_suspect + group.who, group.stood, group.after_s) for group in found.standings]


def test_a_death_comes_first_and_its_consequences_follow_in_order():
    log = init(range(8)) + torchrun_entry(6, -11) + timeouts(0, 1, time="302 10:25:31.1") + timeouts(2, seq=8)
    found = explained(log)
    assert stood(found) == [
        ("*rank 6", "crashed", 0),
        ("rank 2", "waited in AllReduce 8, and timed out", 600),
        ("ranks 0 and 1", "waited in AllReduce 9, and timed out", 630),
        ("ranks 3 to 5 and 7", "no report in the input", None),
    ]
    assert [group.hosts for group in found.standings[::3]] == [["gpu-02"], ["gpu-01", "gpu-02"]]


def test_dumps_and_call_lines_place_a_rank_that_does_not_wait():
    waiting, done = [entry(1), entry(2, state="scheduled")], [entry(1)]
    dumps = {rank: dump(done if rank == 2 else waiting, {"0": range(4)}) for rank in range(4)}
    assert stood(explained(dumps=dumps)) == [
        ("*rank 2", "finished collective 1", None),
        ("ranks 0, 1 and 3", "waited in AllReduce 2", None),
    ]
    counts = [
        Standing(Who(rank), When(1), "calls", (Position("0xabc", count),))
        for rank, count in enumerate([4, 3, 4])
    ]
    assert stood(explain(counts, stalled=True)) == [
        ("*rank 1", "last called collective 3 of communicator 0xabc", None),
        ("ranks 0 and 2", "last called collective 4 of communicator 0xabc", None),
    ]


def test_many_places_make_few_groups_that_still_count_every_rank():
    found = explained(init(range(64)) + "".join(timeout(rank, seq=rank) for rank in range(1, 64)))
    assert [group.who for group in found.standings if group.stood == "stood elsewhere"][1] == "rank 63"
    assert len(found.standings) == 13
    assert sum(group.ranks for group in found.standings) == 64
    assert [group.who for group in found.standings if group.stood.startswith("no report")] == ["rank 0"]


def test_the_silent_ranks_of_a_huge_job_are_counted_and_not_listed():
    found = explained(dumps={0: dump([entry(1, state="scheduled")], {"0": range(100_000)})})
    assert sum(group.ranks for group in found.standings) == 100_000
    assert found.standings[-1].who.endswith("other ranks")
