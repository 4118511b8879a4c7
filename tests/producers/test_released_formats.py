"""Checkpoints and frames that a released agent wrote."""

import json

import msgspec
import pytest
import xxhash

from laterank.producers.checkpoint import VERSION
from laterank.transport.frame_codec import decode_frame
from tests.support import agent_fixture
from tests.support.kafka import delete_topics
from tests.support.tailing import as_document


@pytest.fixture(params=range(1, VERSION + 1))
def recording(request):
    path = agent_fixture.FIXTURES / f"checkpoint-{request.param}.msgpack"
    return msgspec.msgpack.decode(path.read_bytes(), type=agent_fixture.Recording)


def moved_to(folder, checkpoint):
    """A checkpoint names files by path and inode, which differ in every run of the test."""
    document = json.loads(checkpoint)
    for file in document["tailer"]["files"]:
        path = folder / file["path"].rpartition("/")[2]
        file |= {"path": str(path), "key": [path.stat().st_dev, path.stat().st_ino]}
    digest = xxhash.xxh3_64_hexdigest(json.dumps(document["tailer"]).encode())
    return json.dumps(document | {"digest": digest})


def test_the_agent_resumes_where_a_released_agent_stopped(recording, kafka, tmp_path):
    agent_fixture.write_files(tmp_path, recording.files, appended=True)
    (tmp_path / "state").mkdir()
    checkpoint = moved_to(tmp_path / "logs", recording.checkpoint)
    (tmp_path / "state" / agent_fixture.CHECKPOINT_NAME).write_text(checkpoint)
    try:
        shipped = agent_fixture.lines_in(agent_fixture.tail_once(kafka, tmp_path))
    finally:
        delete_topics(kafka, agent_fixture.TOPIC_PREFIX)
    # Five of the six files have grown by two lines each.
    assert len(shipped) == 10
    assert shipped == recording.resumed_lines


def holds(value, expected):
    """Equal, except that a later release may add fields."""
    if isinstance(expected, dict):
        return all(key in value and holds(value[key], inner) for key, inner in expected.items())
    if isinstance(expected, list):
        return len(value) == len(expected) and all(map(holds, value, expected))
    return value == expected


def test_the_frames_of_a_released_agent_open_whole(recording):
    for message, header, text in recording.frames:
        frame = decode_frame(message)
        assert frame.text == text
        assert holds(as_document(frame.header), header)
    filled = {key for _, header, _ in recording.frames for key, value in header.items() if value}
    assert filled >= {"chunks", "refusals", "marks", "heartbeat", "health"}
