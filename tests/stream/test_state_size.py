"""What a worker remembers levels off, while jobs and communicators come and go."""

import pytest

from laterank.formats.columnar.cache import Cache
from laterank.stream.decode.decoder import Decoder
from laterank.stream.match.stage import judge_of
from tests.support.formats import frames_of, info, init
from tests.support.stages import Partitioned, frame, record


def test_the_saved_state_levels_off_over_many_short_jobs():
    fleet, sizes = Partitioned(1, source_timeout_s=2), []
    for number in range(100, 190):
        at_s, job = 2 * number, f"job-{number}"
        log = [init(rank=rank, nranks=2, host=f"host{rank}", pid=100 + rank).decode() for rank in (0, 1)]
        lines = [record(rank, 0, at_s, 1000, comm="0x9f3c5a7e12b4d6") for rank in (0, 1)]
        frames = [frame("a", log, at_s - 1, job=job, kind="debug", file_id=2), frame("a", lines, job=job)]
        fleet.tick(at_s, {0: frames})
        sizes.append(fleet.state_bytes())
    assert len(fleet.views["jobs"]) == 89
    assert 2 * sizes[5] < sizes[45] and sizes[-1] < 1.01 * sizes[45]


def test_a_process_with_one_gpu_keeps_nothing_of_its_ended_communicators():
    ended = info("comm 0x5500 rank 2 nranks 4 cudaDev 0 busId 1b000 - Destroy COMPLETE")
    lives = [init(id=f"0x{number}") + ended for number in range(1000, 1300)]
    decoder, sizes = Decoder(), []
    for each in frames_of(b"".join(lives[:150]), b"".join(lives[150:])):
        decoder.decode([each])
        sizes.append(len(decoder.snapshot()))
    assert sizes[1] < 1.01 * sizes[0]
    assert decoder.gpu_of("job", "gpu-a01", 4711, "0x1000", 2) == "0000:1b:00.0"


def test_the_decoders_cache_keeps_what_is_in_use_and_forgets_the_rest():
    cache, validated = Cache(), []
    for keys in [[b"lasting", b"ended"], *[[b"lasting"]] * 600, [b"ended"]]:
        assert cache.look_up(keys, lambda at, keys=keys: validated.append(keys[at]) or keys[at]) == keys
    assert validated == [b"lasting", b"ended", b"ended"]


@pytest.mark.parametrize("seed", [0, 16])
def test_a_job_whose_last_agent_starts_as_the_first_ends_is_counted_whole_and_forgotten(seed):
    """With these seeds, one match partition ends the job a second time after the judge has closed it."""
    fleet = Partitioned(2, seed=seed, source_timeout_s=2)
    first, last = ([record(rank, seq, seq / 5, 1000) for seq in range(3)] for rank in (0, 1))
    frames = [*5 * [{0: [frame("a", first, 1)]}], {0: [frame("a")], 1: [frame("b", last)]}, *8 * [None]]
    for at_s, each in enumerate(frames):
        fleet.tick(at_s, each)
    assert fleet.judged_jobs() == ["job"]
    other = next(name for name in "abcdef" if judge_of(name, 2) == judge_of("job", 2))
    for at_s in range(100, 104):
        fleet.tick(at_s, {0: [frame("a", [], at_s, job=other)]})
    assert fleet.judged_jobs() == [other]
    assert [job["records"] + job["late_records"] for job in fleet.views["jobs"]] == [6]
