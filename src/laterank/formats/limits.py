"""The limits on input, shared by the filters, the decoders and the stages. docs/formats.md lists them."""

import re

MAX_RANKS = 2**20
# Several times as many as any node holds.
MAX_GPUS_PER_NODE = 256
MAX_PID = 2**31 - 1
# The length of the name of a job or a node, or of a label.
MAX_NAME_CHARS = 256
# One operation: more than any GPU's memory, and a month.
MAX_BYTES = 2**40
MAX_EXEC_US = 30 * 86_400 * 10**6
# What a watchdog may say that it has waited, which is charged to every GPU of the job: two days.
MAX_WAITED_MS = 2 * 86_400 * 1000
# Stands for NULL in columns of integers.
ABSENT = -(2**63)
# A verbose record nests five levels deep.
MAX_NESTING = 32
# An indented record, or a line joined from a container's fragments. Verbose records reach 15 KB.
MAX_JOINED_BYTES = 512 * 1024
MAX_WARNING_BYTES = 4096
# The years 2000 to 2099.
FIRST_TS_US = 946_684_800_000_000
END_TS_US = 4_102_444_800_000_000
# The days that one file's records may fall on. A day of a real job fills far more than these 100 records.
FREE_DAYS, BYTES_PER_FURTHER_DAY = 32, 32 << 10

# What is believed of a record, given those around it. One that is not believed is stored, but not scored.
# By default PyTorch ends a job that waits for longer. So a longer gap is a suspension, or a wrong time.
LONGEST_PAUSE_US = 600 * 10**6
# A call line that is dated this far from both its neighbours does not date its job.
MAX_CALL_GAP_US = 86_400 * 10**6
# Nor does a report from a rank this far beyond all others give its size.
MAX_RANK_GAP = 4096
# A time that goes back by less costs only the records of that moment.
LEAST_CLOCK_STEP_US = 10**6
# The size filter leaves gaps up to the first in sequence numbers, and a ring that overflows up to the second.
SURE_SEQ_STEP, MAX_UNCONFIRMED_SEQ_STEP = 32, 1024
# How much longer than the time since the operation before it one may last: records are dumped late.
DURATION_SLACK_US = 60 * 10**6
# A first operation has none before it, and may wait for a peer that starts late.
MAX_FIRST_EXEC_US = 2 * 3600 * 10**6
# 10 TB/s, which is several times the fastest NVLink.
MAX_BYTES_PER_US = 10**7

# For each job. Large models use about 20 communicators on each GPU; beyond this, ended ones are forgotten.
MAX_COMMS_PER_GPU = 64
# A job beyond one of these at any one time is set aside. A series is one rank's op in one communicator.
MAX_SERIES_PER_JOB = 2**21
MAX_ATTEMPTS_PER_JOB = 2**14

TOO_DEEP = f"the record nests deeper than {MAX_NESTING} levels, which Inspector never writes"
UNPRINTABLE_HOST = "a host's name has no control characters"

_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])')


class BadLine(ValueError):
    """Will never parse: it becomes a row of `rejects`."""


def depth_after(text: bytes, depth: int = 0) -> int | None:
    """How many brackets are open after this JSON text. None as soon as it nests too deep."""
    for token in _STRING_OR_BRACKET.finditer(text):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if depth > MAX_NESTING:
                return None
    return depth


def nests_too_deep(text: bytes) -> bool:
    return text.count(b"{") + text.count(b"[") > MAX_NESTING and depth_after(text) is None
