"""Recognises intact call lines by their shape, several times faster than a regular expression for each line.

A line's shape is the line with every hex digit made 0. Shapes are few, so each is matched only once.
Whether the digits make sense is left to the decoder.
"""

import re
from dataclasses import dataclass
from io import BytesIO

from stringzilla import count, translate

from laterank.formats.debug_log.grammar import CALL, CALL_END, STAMP
from laterank.formats.prefixes import CONTAINER_TIME, FIXED_PREFIXES, unnamed
from laterank.formats.protocol import FILTER_BLOCK_BYTES

_TO_SHAPE = bytes.maketrans(b"123456789abcdef", b"0" * 15)
# The fixed words that have hex digits among their letters.
_WORDS = (
    *(b" %s " % word for word in b"sendbuff recvbuff count datatype comm stream globalrank".split()),
    *(b"stdout", b"stderr", b"[default", b"[rank", b"[nranks=", b" task ", b" pid=", b'"stream"', b'"time"'),
)
# The tuner's and the tracer's lines can be as many as the calls.
_ECHO = rb"NCCL CALL \w++\([0x,-]*+\)|\[0++\] NCCL INFO (?:\w++: )?0++ Byt0s -> Algo [\w {}.=]++"
_MESSAGE = (
    rb"(?P<message>(?P<stamp>%s)?+(?P<process>[\w-]{1,255}+:0{1,10}+):0{1,10}+ "
    rb"(?:\[0{1,9}+\] NCCL INFO %s|(?P<echo>%s)))"
    % (unnamed(STAMP), unnamed(CALL + CALL_END).replace(b"[A-Za-z]", rb"\w"), _ECHO)
)
_COLOURS = rb"(?:\x1b\[[0;]*+m)*+"
# Those of Ray, srun and pdsh. Their words are the user's, or may only look like a number.
_FREE_PREFIX = rb"%s\([\w.]{1,200}+ pid=0++(?:, ip=[0.]++)?+\)%s | *+0{1,6}+: |[\w.-]{1,255}+: " % (
    _COLOURS,
    _COLOURS,
)
_AS_IT_IS = re.compile(rb"%s%s\n" % (FIXED_PREFIXES, _MESSAGE))
_PREFIXED = rb"(?:%s)?+(?:\[(?:default|rank)0++\]:)?+%s" % (_FREE_PREFIX, _MESSAGE)
_BEHIND_PREFIX = re.compile(rb"(?:(?P<container>%s) std(?:out|err) F )?+%s\n" % (CONTAINER_TIME, _PREFIXED))
_IN_DOCKER = re.compile(
    rb'\{"log":"%s(?:\\r)?+\\n","stream":"std(?:out|err)","time":"(?P<container>%s)"\}\n'
    % (_PREFIXED, CONTAINER_TIME)
)
_MAX_SHAPES = 8192
_MAX_LINE_BYTES = 1024


@dataclass(frozen=True, eq=False, slots=True)
class CallShape:
    # Where the line has HOST:PID.
    process: slice
    # The line only repeats a call, and is left out.
    is_echo: bool
    # The line to ship is `line[time] + filler + line[message]`: the line itself, unless it `is_rewritten`.
    message: slice
    is_rewritten: bool = False
    filler: bytes = b""
    time: slice | None = None


def _read_shape(line: bytes) -> CallShape | None:
    if (found := _AS_IT_IS.fullmatch(line)) and not found["label"]:
        return CallShape(slice(*found.span("process")), bool(found["echo"]), slice(-1))
    if not (found := _BEHIND_PREFIX.fullmatch(line) or _IN_DOCKER.fullmatch(line)):
        return None
    time = slice(*found.span("container")) if found["container"] and not found["stamp"] else None
    head = b" stdout F " if time else b""
    # The line keeps its length, or each would need its offset beside it. The filler is a label of srun.
    room = len(line) - len((line[time] if time else b"") + head + found["message"] + b"\n")
    process, message = slice(*found.span("process")), slice(*found.span("message"))
    return CallShape(process, bool(found["echo"]), message, True, head + b"0: ".rjust(room), time)


class _Shapes(dict[bytes, CallShape | None]):
    def __missing__(self, shape: bytes) -> CallShape | None:
        if b" NCCL " not in shape or len(shape) > _MAX_LINE_BYTES:
            return None
        line = shape
        for word in _WORDS:
            line = line.replace(word.translate(_TO_SHAPE), word)
        if len(self) >= _MAX_SHAPES:
            self.clear()
        found = self[shape] = _read_shape(line)
        return found


_SHAPES = _Shapes()


def shapes_of(block: bytes) -> list[CallShape | None]:
    """None for each line that is not an intact call."""
    return list(map(_SHAPES.__getitem__, BytesIO(translate(block, _TO_SHAPE))))


def processes_of(lines: list[bytes], shapes: list[CallShape]) -> list[bytes]:
    return [line[shape.process] for line, shape in zip(lines, shapes, strict=True)]


def text_to_ship(lines: list[bytes], shapes: list[CallShape]) -> bytes:
    distinct = set(shapes)
    if not any(shape.is_rewritten for shape in distinct):
        return b"".join(lines)
    parts = [b"\n"] * (3 * len(lines))
    parts[0::3] = [shape.filler for shape in shapes]
    parts[1::3] = [line[shape.message] for line, shape in zip(lines, shapes, strict=True)]
    if any(shape.time for shape in distinct):
        parts[0::3] = [
            (line[shape.time] if shape.time else b"") + shape.filler
            for line, shape in zip(lines, shapes, strict=True)
        ]
    return b"".join(parts)


def sole_caller(block: bytes) -> tuple[bytes, int]:
    """HOST:PID and the count of lines, if all are its calls and can be shipped as they are. Otherwise 0."""
    # The shortcut saves nothing on a few lines, or on more than fit in the CPU's cache.
    if not _MAX_LINE_BYTES < len(block) < 2 * FILTER_BLOCK_BYTES:
        return b"", 0
    first = block[: block.find(b"\n") + 1]
    if not (found := _SHAPES[first.translate(_TO_SHAPE)]) or found.is_rewritten:
        return b"", 0
    process, lines = first[found.process], count(block, b"\n")
    if count(block, process) != lines:
        return b"", 0
    for shape in set(BytesIO(translate(block, _TO_SHAPE))):
        found = _SHAPES[shape]
        if not found or found.is_echo or found.is_rewritten:
            return b"", 0
        if shape[found.process] != process.translate(_TO_SHAPE):
            return b"", 0
    return process, lines
