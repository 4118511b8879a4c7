"""The fixture that pins the agent's checkpoint and frames, as a released `laterank tail` wrote them.

When the checkpoint's version rises, run `python -m tests.support.agent_fixture`. Leave older files alone.
"""

import gzip
import tempfile
from pathlib import Path

import msgspec

from laterank.model.frames import HealthSample, Refusal
from laterank.producers.checkpoint import VERSION
from laterank.transport.frame_codec import decode_frame, encode_frame
from tests.support.data import ROOT
from tests.support.fleet import laterank
from tests.support.kafka import LocalKafka, read_topic
from tests.support.tailing import as_document, calls, placed_lines, records

FIXTURES = ROOT / "tests" / "fixtures" / "agent"
# A checkpoint holds only for the topic prefix that it was saved with.
TOPIC_PREFIX = "agent-fixture"
CHECKPOINT_NAME = "laterank-positions.json"


class Recording(msgspec.Struct):
    # By file name: its content when the checkpoint was saved, and what was appended afterwards.
    files: dict[str, tuple[bytes, bytes]]
    checkpoint: str
    # What the second run shipped: file id, offset, line number and text.
    resumed_lines: list[tuple[int, int, int, bytes]]
    # Each message with the header and the text that it holds.
    frames: list[tuple[bytes, dict, bytes]]


def _container_log(text):
    return b"".join(b"2026-03-02T10:00:00.000000000Z stdout F " + line for line in text.splitlines(True))


def _files():
    return {
        "records.log": (records(3), records(2, first=3)),
        "debug.log": (calls(3) + b"the job's own output\n", calls(2, first=3)),
        "container.log": (_container_log(calls(3, pid=2)), _container_log(calls(2, first=3, pid=2))),
        "powershell.log": (
            calls(3, pid=3).decode().encode("utf-16"),
            calls(2, 3, pid=3).decode().encode("utf-16-le"),
        ),
        "growing.log.gz": (gzip.compress(records(3, pid=4)), gzip.compress(records(2, first=3, pid=4))),
        "finished.log.gz": (gzip.compress(records(3, pid=5)), b""),
    }


def write_files(folder, files, *, appended):
    (folder / "logs").mkdir(exist_ok=True)
    for name, (first, later) in files.items():
        (folder / "logs" / name).write_bytes(first + later * appended)


def tail_once(kafka, folder):
    """Returns every message that the raw topic holds afterwards."""
    flags = [
        f"--kafka={kafka}",
        f"--topic-prefix={TOPIC_PREFIX}",
        "--partitions=1",
        f"--state={folder}/state",
    ]
    names = ["--job=job", "--node=n1", "--cluster=east", "--labels=rack=r1"]
    laterank("tail", folder / "logs", "--once", *flags, *names)
    return [message.value() for message in read_topic(kafka, f"{TOPIC_PREFIX}.raw")]


def lines_in(messages):
    placed = (line for message in messages for line in placed_lines(decode_frame(message)))
    return sorted((chunk.file_id, *rest) for chunk, *rest in placed)


def _with_rare_fields(message):
    frame = decode_frame(message)
    frame.header.health = [HealthSample(device="mlx5_0:1", metric="state", value=4, text="ACTIVE")]
    frame.header.refusals = [Refusal(job="job", path="p", file_id=1, offset=2, reason="too long", node="n1")]
    return encode_frame(frame)


def record_fixture(kafka, folder):
    files = _files()
    write_files(folder, files, appended=False)
    first = tail_once(kafka, folder)
    checkpoint = (folder / "state" / CHECKPOINT_NAME).read_text()
    write_files(folder, files, appended=True)
    resumed = tail_once(kafka, folder)[len(first) :]
    frames = [(message, decode_frame(message)) for message in [*first, *_with_rare_fields(first[-1])]]
    contents = [(message, as_document(frame.header), frame.text) for message, frame in frames]
    return Recording(files, checkpoint, lines_in(resumed), contents)


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, LocalKafka(Path(scratch)) as broker:
        recording = record_fixture(broker.address, Path(scratch))
    (FIXTURES / f"checkpoint-{VERSION}.msgpack").write_bytes(msgspec.msgpack.encode(recording))
