import random

import msgspec
import pytest

from laterank.model.batches import Batch, Progress
from laterank.model.errors import BadInput, BadMessage
from laterank.model.frames import Chunk, Frame, FrameHeader
from laterank.producers.simulator.write_files import write_job
from laterank.stream.stage_options import StageOptions
from laterank.stream.worker.tasks import new_task
from laterank.transport.frame_codec import encode_frame
from laterank.transport.record import Record
from laterank.transport.worker_messages import (
    TICK,
    Stamp,
    encode_batch,
    join_payload,
    read_fragment,
    split_payload,
)
from tests.support.task_logs import FIXTURES, LATEST_FIXTURE, SLOW_JOB, TOPICS, Logs, Recording, raw_log

(EMPTY_FRAME,) = encode_frame(Frame(FrameHeader(agent="a", read_at_us=0), b""))


def calls(log, task=None):
    """The clock of each call that the decode stage gets, by offset."""
    task = task or new_task("decode", 0, TOPICS, StageOptions())
    outputs = {offset: task.take(Record("raw", 0, offset, *entry)) for offset, entry in enumerate(log)}
    return {at: output.forward[0].progress.clock_ms for at, output in outputs.items() if output is not None}


def test_frames_are_joined_until_a_tick_and_time_is_the_logs():
    assert calls([(10, EMPTY_FRAME), (20, EMPTY_FRAME), (30, TICK), (430, TICK)]) == {2: 30, 3: 430}


def test_a_backlog_without_ticks_is_cut_by_append_time():
    assert calls([(ms, EMPTY_FRAME) for ms in (0, 300, 600, 700, 1200)]) == {2: 600, 4: 1200}


@pytest.mark.parametrize(("is_upgraded", "last_offset"), [(False, 3), (True, 1)])
def test_a_task_keeps_the_size_of_calls_that_it_began_with(is_upgraded, last_offset):
    text = b" " * ((4 << 20) - 1) + b"\n"
    chunk = Chunk(kind="debug", job="job", path="", file_id=1, runs=[(0, 0, 1)], size_bytes=len(text))
    (value,) = encode_frame(Frame(FrameHeader(agent="a", read_at_us=0, chunks=[chunk]), text))
    task = new_task("decode", 0, TOPICS, StageOptions())
    (fragment,) = map(read_fragment, task.snapshot())
    saved = msgspec.msgpack.decode(join_payload([fragment.data], fragment.digest))
    if is_upgraded:
        del saved["call_text_bytes"]
    task.restore(0, msgspec.msgpack.encode(saved))
    assert min(calls([(0, value)] * 4, task)) == last_offset


def test_a_brokers_clock_that_steps_back_does_not_turn_time_back():
    assert calls([(900, TICK), (100, TICK), (1000, TICK)]) == {0: 900, 1: 900, 2: 1000}


def test_the_state_never_covers_frames_that_the_stage_has_not_seen():
    task = new_task("decode", 0, TOPICS, StageOptions())
    for offset, value in enumerate([TICK, EMPTY_FRAME, EMPTY_FRAME]):
        task.take(Record("raw", 0, offset, 5, value))
    with pytest.raises(BadMessage):
        task.take(Record("raw", 0, 3, 5, b"poison"))
    assert (task.resume_offset, task.next_offset) == (1, 4)


@pytest.mark.parametrize("stamp", [Stamp("judge", 0, 1), Stamp("decode", 7, 1), Stamp("match", 0, 1)])
def test_a_batch_from_the_wrong_place_is_bad(stamp):
    (value,) = split_payload(stamp, encode_batch(Batch(0, Progress(0))))
    with pytest.raises(BadMessage, match="does not feed this topic"):
        new_task("match", 0, TOPICS, StageOptions()).take(Record("match", 0, 0, 0, value))


def test_state_that_cannot_be_read_is_explained():
    with pytest.raises(BadInput, match="judge state of partition 0 in state cannot be read"):
        new_task("judge", 0, TOPICS, StageOptions()).restore(5, msgspec.msgpack.encode({"stage": 1}))


def test_crashes_at_any_point_change_no_result(tmp_path):
    write_job(SLOW_JOB, tmp_path)
    raw = raw_log(tmp_path)
    undisturbed, crashing, chance = Logs({"raw": raw}).run(), Logs({"raw": raw}), random.Random(0)
    for saved_at in range(3, len(raw), 5):
        state = crashing.run(saved_at).snapshot()
        crashing.run(saved_at + chance.randint(0, 6))
        crashing.restart(state)
    crashing.run()
    assert len(crashing.logs["match"]) > len(undisturbed.logs["match"])
    assert len({row["id"] for row in undisturbed.rows("incidents")}) == 1
    for table in ("collectives", "rank_windows", "scores", "incidents", "jobs"):
        assert crashing.rows(table) == undisturbed.rows(table)


@pytest.mark.parametrize("path", sorted({*FIXTURES.iterdir(), LATEST_FIXTURE}), ids=lambda path: path.stem)
def test_the_messages_and_state_of_every_release_still_open(path):
    recording = msgspec.msgpack.decode(path.read_bytes(), type=Recording)
    # With its state, and without: then the stages read that release's batches.
    for state in (recording.state, []):
        logs = Logs(recording.logs, state).run()
        incidents = logs.rows("incidents")
        ids = {row["id"] for row in incidents}
        if state or path == LATEST_FIXTURE:
            assert ids == {recording.incident_id}
        else:
            # Another release may put the onset elsewhere, and the id follows from it.
            assert len(ids - {recording.incident_id}) <= 1
            assert len({(row["host"], row["pid"]) for row in incidents}) == 1
        assert (incidents[-1]["verdict"], incidents[-1]["resolution"]) == ("late_rank", "job_ended")
        assert incidents[-1]["gpu"] is not None
        assert logs.rows("jobs")[-1]["records"] == len(logs.rows("collectives"))
