"""The text that launchers and container runtimes put around a line, and how to remove it."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from laterank.formats.filtered import Place
from laterank.formats.limits import MAX_JOINED_BYTES, nests_too_deep

CONTAINER_TIME = rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)"
# torchrun, srun and Ray, after the time that `kubectl logs --timestamps` adds.
LAUNCHERS = (
    rb"(?:(?P<container>%s) )?+" % CONTAINER_TIME
    + rb"(?:\[[\w-]++\]: ?| *+\d{1,6}+: |\([^()]{0,200}pid=\d++[^()]*+\) )*+"
)
# Launchers' prefixes that hold no free text, and so may stay on a line.
FIXED_PREFIXES = (
    rb"(?:(?P<container>%s) std(?:out|err) F )?+" % CONTAINER_TIME
    + rb"(?:\[(?:\d++,)?\d++\]<stdout>:| *+(?P<label>\d{1,6}+): )?+(?:\[(?:default|rank)\d++\]:)?+"
)

# Output without any of these has no fragments to join and nothing to strip inside a line.
MARKERS = (b"{", b" P", b"\x1b", b"]<std")
_CRI = re.compile(rb"(%s) (stdout|stderr) ([FP])(?: |$)" % CONTAINER_TIME)
_TIME = re.compile(CONTAINER_TIME)
# Colours and Open MPI's tags land anywhere in a line, also inside a field.
_NOISE = re.compile(rb"\x1b\[[0-9;?]*+[A-Za-z]|\[(?:\d++,)?\d++\]<std(?:out|err)>: ?")


def unnamed(pattern: bytes) -> bytes:
    """The pattern without its named groups, so that it can be part of another."""
    return re.sub(rb"\(\?P<\w+>", b"(?:", pattern)


# Of a line that is too long, this much is kept to tell whether it held a message of ours.
_EXCERPT_BYTES = 1024


class Unwrapped(NamedTuple):
    text: bytes
    # The place of the last fragment, so that the lines of both output streams stay in order.
    place: Place
    # When the container runtime received the line, or empty.
    time: bytes = b""
    # The fragments passed the limit, and `text` is only an excerpt, padded to that length.
    overlong: bool = False


class Unwrapper:
    """Joins the fragments into which CRI and docker cut long lines, separately for each output stream."""

    def __init__(self, state: dict[str, Any], messages: Sequence[re.Pattern[bytes]]) -> None:
        """`messages` find what must not go unnoticed in a line that is too long to be kept."""
        self._messages = messages
        self._held = {
            stream: Unwrapped(text.encode("latin-1"), Place(*place), time.encode())
            for stream, (text, place, time) in state.items()
        }

    def state(self) -> dict[str, Any]:
        return {
            stream: [held.text.decode("latin-1"), list(held.place), held.time.decode()]
            for stream, held in self._held.items()
        }

    @property
    def idle(self) -> bool:
        return not self._held

    def unwrap(self, line: bytes, place: Place) -> Unwrapped | None:
        """None while the rest of the line is still to come."""
        if cri := _CRI.match(line):
            stream, text, time, last = cri[2].decode(), line[cri.end() :], cri[1], cri[3] == b"F"
        elif line.startswith(b'{"log":') and (entry := _docker_entry(line)):
            stream, text, time = entry
            last = text.endswith(b"\n")
        else:
            return Unwrapped(_without_noise(line), place)
        was_overlong = False
        if held := self._held.pop(stream, None):
            time, was_overlong = held.time, len(held.text) > MAX_JOINED_BYTES
            text = (held.text[-_EXCERPT_BYTES:] if was_overlong else held.text) + text
        if was_overlong or len(text) > MAX_JOINED_BYTES:
            # Only the text is saved in a checkpoint, so its length must show that the line is too long.
            text = self._excerpt(text).rjust(MAX_JOINED_BYTES + 1)
        joined = Unwrapped(text, place, time)
        if last:
            return _whole(joined)
        self._held[stream] = joined
        return None

    def _excerpt(self, text: bytes) -> bytes:
        """The start of a message, or else the text's end, where the next fragment may complete one."""
        found = next(filter(None, (pattern.search(text) for pattern in self._messages)), None)
        return text[found.start() : found.start() + _EXCERPT_BYTES] if found else text[-_EXCERPT_BYTES:]

    def finish(self) -> list[Unwrapped]:
        return [_whole(self._held.pop(stream)) for stream in sorted(self._held)]


def _whole(line: Unwrapped) -> Unwrapped:
    text = _without_noise(line.text.rstrip(b"\r\n").replace(b"\n", b" "))
    return Unwrapped(text, line.place, line.time, len(line.text) > MAX_JOINED_BYTES)


def _without_noise(text: bytes) -> bytes:
    return _NOISE.sub(b"", text) if b"\x1b" in text or b"]<std" in text else text


def _docker_entry(line: bytes) -> tuple[str, bytes, bytes] | None:
    try:
        entry = {} if nests_too_deep(line) else json.loads(line.decode(errors="replace"))
    except ValueError:
        return None
    if not isinstance(entry.get("log"), str):
        return None
    time = str(entry.get("time")).encode(errors="replace")
    stream = "stderr" if entry.get("stream") == "stderr" else "stdout"
    return stream, entry["log"].encode(errors="replace"), time if _TIME.fullmatch(time) else b""
