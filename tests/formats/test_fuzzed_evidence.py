"""A few cases of bench/fuzz_hangs.py, and what its long runs have found."""

import random

import pytest

from bench.fuzz import invented_reports
from bench.fuzz_hangs import TARGETS
from laterank.formats.job_output.report_finder import find_reports
from laterank.formats.job_output.warning_meanings import read_warning
from laterank.formats.ras.reply_parser import BadReply, parse_reply
from tests.support.ras import as_json, as_text, data_parallel


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_evidence_is_read_or_refused(target):
    lines = b"".join(invented_reports()).splitlines()
    assert sum(target(random.Random(seed), lines) for seed in range(60)) > 30


def test_a_wrapped_line_without_the_watchdogs_prefix_is_no_report():
    assert find_reports(b"[rank1]:[step 5] Watchdog cau") == []


def test_a_devices_name_is_bounded():
    assert read_warning("Got completion with error 12 hca " + "x" * 999).device == "x" * 64


def test_a_reply_that_claims_too_many_gpus_is_refused():
    with pytest.raises(BadReply, match="more than"):
        parse_reply(as_text(data_parallel([1] * 8)).replace(b" 8\n\nComm", b" 2097152\n\nComm"))


def test_a_reply_cannot_make_a_small_job_huge():
    job = data_parallel([1] * 8)
    assert parse_reply(as_json(job).replace(b'"size": 8', b'"size": 1048576')).gpus == 8
    with pytest.raises(BadReply, match="its 2 nodes cannot have"):
        parse_reply(as_text(job).replace(b" 8\n\nComm", b" 1048576\n\nComm"))
