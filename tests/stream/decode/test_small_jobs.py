"""Small jobs share a call of the decoder, and each gets what it would have got alone."""

from unittest import mock

from laterank.model.batches import Frames
from laterank.stream.decode.decoder import Decoder
from laterank.stream.decode.stage import DecodeStage
from laterank.stream.stage_options import StageOptions
from tests.support.formats import call, init
from tests.support.stages import START_MS, frame, record


def frames_of(number):
    """The jobs have the same hosts, files and communicators. Some have irregular or damaged lines."""
    job, lines = f"job{number}", [record(0, seq, seq, 1000 + number) for seq in range(1 + number % 3)]
    lines += [record(1, 9, 9, 5, op="Send", peer=0).replace(":", ": ", 1)] * (number % 4 == 1)
    lines += ['{"header":{"id":"0x\n'] * (number % 5 == 2)
    return [frame(agent, lines, 10, job=job) for agent in ("a", "b")]


def decode(frames):
    """What is stored and what is sent on, and the count of the decoder's calls."""
    with mock.patch.object(Decoder, "decode_job", autospec=True, side_effect=Decoder.decode_job) as calls:
        output = DecodeStage(0, 1, StageOptions()).process(Frames([(START_MS, f) for f in frames], START_MS))
    stored = [(name, repr(row)) for name, table in output.rows.items() for row in table.to_pylist()]
    onward = {name: table.to_pylist() for name, table in output.forward[0].tables.items()}
    return sorted(stored), onward, calls.call_count


def test_each_job_gets_the_rows_that_it_gets_alone():
    jobs = [frames_of(number) for number in range(40)]
    alone = [decode(frames) for frames in jobs]
    stored, onward, calls = decode([frames[agent] for agent in (0, 1) for frames in jobs])
    assert calls == 2 and {name for name, _ in stored} == {"collectives", "rejects"}
    assert stored == sorted(row for each in alone for row in each[0])
    assert onward == {name: rows for each in alone for name, rows in each[1].items()}


def test_debug_logs_are_decoded_alone_since_a_second_try_would_drop_their_lines():
    text = (init() + call()).decode()
    logs = [frame("a", [text], 10, job=job, kind="debug") for job in ("x", "y")]
    assert decode([*logs, *frames_of(0), *frames_of(3)])[2] == 3
