"""Recognises intact call lines by their shape, several times faster than a regular expression for each line.

A line's shape is the line with every hex digit made 0. Shapes are few, so each is matched only once.
Whether the digits make sense is left to the decoder.
"""

import re
from dataclasses import dataclass
from io import BytesIO
from operator import add
from struct import Struct

from stringzilla import count, translate

from laterank.formats.debug_log.grammar import CALL, CALL_END, STAMP
from laterank.formats.prefixes import CONTAINER_TIME, FIXED_PREFIXES, unnamed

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
    size_bytes: int
    # Where the line has HOST:PID.
    process: slice
    # The line only repeats a call, and is left out.
    is_echo: bool
    # Formats of `struct` that each pass over the whole line, and pick one part of it.
    pick_process: str
    pick_time: str
    pick_message: str
    # The line to ship is `time + filler + message`: the line itself, unless it `is_rewritten`.
    filler: bytes
    has_time: bool
    is_rewritten: bool


def _read_shape(line: bytes) -> CallShape | None:
    as_it_is = (found := _AS_IT_IS.fullmatch(line)) is not None and not found["label"]
    if not (found := found if as_it_is else _BEHIND_PREFIX.fullmatch(line) or _IN_DOCKER.fullmatch(line)):
        return None
    time, message, filler = (0, 0), (0, len(line) - 1), b""
    if not as_it_is:
        has_time = found["container"] and not found["stamp"]
        time, filler = (found.span("container"), b" stdout F ") if has_time else (time, filler)
        message = found.span("message")
        # The line keeps its length, or each would need its offset beside it. The filler is a label of srun.
        filler += b"0: ".rjust(len(line) - (time[1] - time[0]) - len(filler + found["message"] + b"\n"))
    process = found.span("process")
    picks = (f"{start}x{end - start}s{len(line) - end}x" for start, end in (process, time, message))
    pick_process, pick_time, pick_message = picks
    return CallShape(
        size_bytes=len(line),
        process=slice(*process),
        is_echo=bool(found["echo"]),
        pick_process=pick_process,
        pick_time=pick_time,
        pick_message=pick_message,
        filler=filler,
        has_time=time != (0, 0),
        is_rewritten=not as_it_is,
    )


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


def _pick(block: bytes, start: int, picks: list[str]) -> tuple[bytes, ...]:
    """One part of each line. That takes a third of the time of splitting the lines and slicing each."""
    return Struct("".join(picks)).unpack_from(block, start)


def size_of(shapes: list[CallShape]) -> int:
    return sum([shape.size_bytes for shape in shapes])


def processes_of(block: bytes, start: int, shapes: list[CallShape]) -> tuple[bytes, ...]:
    return _pick(block, start, [shape.pick_process for shape in shapes])


def text_to_ship(block: bytes, start: int, shapes: list[CallShape], kinds: set[CallShape]) -> bytes:
    """It is as long as the lines that it stands for. `kinds` holds at least each of the shapes."""
    if not any(shape.is_rewritten for shape in kinds):
        return block[start : start + size_of(shapes)]
    parts = [b"\n"] * (3 * len(shapes))
    parts[0::3] = [shape.filler for shape in shapes]
    parts[1::3] = _pick(block, start, [shape.pick_message for shape in shapes])
    if any(shape.has_time for shape in kinds):
        parts[0::3] = map(add, _pick(block, start, [shape.pick_time for shape in shapes]), parts[0::3])
    return b"".join(parts)


def sole_caller(block: bytes) -> tuple[bytes, int]:
    """HOST:PID and the count of lines, if all are its calls and can be shipped as they are. Otherwise 0."""
    # The shortcut saves nothing on a few lines.
    if len(block) <= _MAX_LINE_BYTES:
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
