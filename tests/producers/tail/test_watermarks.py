"""Windows close on watermarks, so a watermark may never run ahead of the text."""

import os
import re
import socket
import subprocess
import sys

import pytest

from laterank.model.frames import END_US
from laterank.producers.tail.job_files import RETIRE_AFTER_IDLE_S
from tests.support.tailing import START_US, calls, read_once, record, records


def seconds(watermark):
    return (watermark.event_us - START_US) / 1e6


def assert_no_record_follows_its_watermark(frames):
    watermark_us = 0
    for frame in frames:
        assert all(int(ts) >= watermark_us for ts in re.findall(rb'timestamp_us":(\d+)', frame.text))
        watermark_us = max(
            [watermark_us, *(watermark.event_us or 0 for watermark in frame.header.watermarks)]
        )


def test_a_backlog_is_read_in_step_with_debug_logs_first(node):
    for pid in range(12):
        text = b"".join(record(seq, pid=pid) for seq in range(0, 1200, 1 + pid % 3))
        node.write(f"gpu-a01-pid{pid}.log", text)
    node.write("z-debug.log", calls(1000))
    shipped = read_once(node.folder, poll_bytes=60_000)
    watermarks = [watermark.event_us for watermark in shipped.watermarks()]
    assert watermarks == sorted(watermarks)
    assert (watermarks[0], watermarks[-1], watermarks.count(END_US)) == (0, END_US, 1)
    assert len(set(watermarks)) > 30
    assert_no_record_follows_its_watermark(shipped.frames)
    assert shipped.text.rindex(b"opCount") < shipped.text.index(b'"coll_sn":60,')
    assert shipped.frames[-1].header.heartbeat.finished


def test_files_that_were_joined_end_to_end_hold_the_watermark_until_their_end(node):
    node.write("all.log", records(300, pid=1) + records(300, pid=2))
    assert_no_record_follows_its_watermark(read_once(node.folder, poll_bytes=20_000).frames)


def test_a_job_of_debug_logs_has_no_event_time(node):
    node.write("log", calls(3))
    node.drain()
    assert [(watermark.event_us, watermark.caught_up) for watermark in node.watermarks()] == [(None, True)]


def test_a_folder_without_nccl_text_is_no_job(node):
    node.write("notes.txt", b"hello\n")
    node.drain()
    assert node.watermarks() == []


def test_a_followed_file_at_its_end_vouches_for_the_time_since_it_grew(node):
    node.write("a", record(100, pid=1))
    node.write("b", record(103, pid=2))
    node.drain(2)
    assert seconds(node.watermarks()[-1]) == pytest.approx(101.5, abs=0.01)
    assert node.watermarks()[-1].caught_up


def test_an_idle_file_lets_go_and_a_job_of_idle_files_still_advances(node):
    node.write("a", record(0, pid=1))
    node.drain(11)
    node.write("b", record(500, pid=2))
    node.drain(1)
    assert seconds(node.watermarks()[-1]) == pytest.approx(500.5, abs=0.01)
    node.drain(60)
    assert seconds(node.watermarks()[-1]) == pytest.approx(560.5, abs=0.01)


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_a_file_servers_wrong_clock_does_not_move_the_watermark(node, skew_s):
    node.write("a", record(0))
    node.drain()
    os.utime(node.write("a", record(1)), (node.now_s + skew_s,) * 2)
    node.drain()
    node.drain(2)
    assert 2.4 < seconds(node.watermarks()[-1]) < 3.1


def test_a_backlog_holds_the_watermark_but_starves_no_file_and_no_job(node):
    (node.folder / "other").mkdir()
    node.write("backlog", calls(20_000))
    node.write("live", records(100))
    node.write("other/log", records(100, pid=2))
    node.start(poll_bytes=100_000)
    for _ in range(20):
        node.poll()
    assert not node.tailer.idle
    assert not node.watermarks()[-1].caught_up
    assert node.heartbeat.lag_s > 5
    assert node.text.count(b"coll_perf") == 200


def test_a_file_that_had_nothing_to_read_is_not_overdue_and_is_read_in_one_piece(node):
    names = [f"rank{pid}" for pid in range(8)]
    for pid, name in enumerate(names):
        node.write(name, record(0, pid=pid))
    node.start(poll_bytes=200_000)
    for _ in range(10):
        node.poll()
    before = len(node.frames)
    for pid, name in enumerate(names):
        node.write(name, record(1, pid=pid) * 40)
    node.drain()
    assert sum(len(frame.header.chunks) for frame in node.frames[before:]) == len(names)


def test_a_long_silence_retires_the_job_and_new_text_brings_it_back(node):
    node.write("a", record(0))
    node.drain()
    node.drain(RETIRE_AFTER_IDLE_S)
    node.drain()
    assert [watermark.event_us == END_US for watermark in node.watermarks()] == [False, True]
    node.write("a", record(699))
    node.drain()
    # One record alone may be misdated.
    assert seconds(node.watermarks()[-1]) < 699
    node.write("a", record(700))
    node.drain()
    assert seconds(node.watermarks()[-1]) == pytest.approx(700, abs=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_local_writer_is_alive_then_exited_and_then_its_job_ends(node):
    host = socket.gethostname().partition(".")[0]
    with (
        (node.folder / "a").open("ab") as log,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log) as process,
    ):
        writer = (host, process.pid)
        node.write("a", record(0, host=f"{host}.example.net", pid=process.pid))
        node.start(job="job")
        node.drain(0)
        assert node.chunks[0].node == host
        node.drain(RETIRE_AFTER_IDLE_S + 1)
        assert (node.watermarks()[-1].alive, node.watermarks()[-1].caught_up) == ([writer], True)
    node.drain(2)
    assert (node.watermarks()[-1].alive, node.watermarks()[-1].exited) == ([], [writer])
    assert node.watermarks()[-1].event_us < END_US
    node.drain(4)
    assert node.watermarks()[-1].event_us == END_US


def test_a_live_process_that_merely_has_the_writers_pid_is_not_reported_alive(node):
    host = socket.gethostname().partition(".")[0]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        # This process has the file open too, but only for reading.
        node.write("a", record(0, host=host, pid=process.pid) + record(0, host=host, pid=os.getpid(), rank=1))
        node.drain(0)
        node.drain(3)
    assert node.watermarks()
    assert not any(watermark.alive for watermark in node.watermarks())


def test_a_writer_on_another_host_is_in_neither_list_even_with_a_live_pid(node):
    node.write("a", record(0, host="elsewhere", pid=os.getpid()))
    node.drain()
    node.drain(30)
    assert not any(watermark.alive or watermark.exited for watermark in node.watermarks())
    assert node.chunks[0].node is None


def test_other_output_in_the_file_does_not_hide_a_stall(node):
    node.write("a", record(0))
    for _ in range(4):
        node.drain(5)
        node.write("a", b"still here\n")
    assert seconds(node.watermarks()[-1]) == pytest.approx(19.5, abs=0.01)


def test_a_record_written_between_the_look_and_the_read_does_not_push_the_watermark_ahead(node):
    node.write("a", records(100))
    node.start(poll_bytes=1000)
    node.poll(60)
    node.write("a", record(160))
    node.drain(0)
    assert seconds(node.watermarks()[-1]) == 160
