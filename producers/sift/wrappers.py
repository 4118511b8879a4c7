"""Takes off what launchers and container runtimes put around a line."""

import json
import re
from dataclasses import dataclass
from typing import Any

from laterank.producers.sift.limits import MAX_JOINED_BYTES, nests_too_deep

CONTAINER_TIME = rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)"
_CRI = re.compile(rb"(%s) (stdout|stderr) ([FP])(?: |$)" % CONTAINER_TIME)
_TIME = re.compile(CONTAINER_TIME)
# Colours and Open MPI's tags land anywhere in a line, also inside a field.
_NOISE = re.compile(rb"\x1b\[[0-9;?]*+[A-Za-z]|\[(?:\d++,)?\d++\]<std(?:out|err)>: ?")
# torchrun, srun and pdsh, Ray.
LAUNCHERS = re.compile(rb"(?:\[[\w-]++\]: ?| *+[\w.-]++: |\([^()]*pid=\d++[^()]*+\) )*+")


@dataclass(frozen=True)
class Unwrapped:
    text: bytes
    # When the container runtime received the line, or empty.
    time: bytes = b""
    # The fragments passed the limit, and `text` is only their beginning.
    overlong: bool = False


class Unwrapper:
    """Joins the fragments into which CRI and docker cut long lines, for each output stream apart."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._held: dict[str, bytes] = {name: text.encode("latin-1") for name, text in state.items()}

    def state(self) -> dict[str, Any]:
        return {name: text.decode("latin-1") for name, text in self._held.items()}

    @property
    def idle(self) -> bool:
        return not self._held

    def unwrap(self, line: bytes) -> Unwrapped | None:
        """None while the rest of the line is still to come."""
        if cri := _CRI.match(line):
            return self._join(cri[2].decode(), line[cri.end() :], cri[1], last=cri[3] == b"F")
        if line.startswith(b'{"log":') and (entry := _docker_entry(line)):
            stream, text, time = entry
            last = text.endswith(b"\n")
            return self._join(stream, text.rstrip(b"\r\n") if last else text, time, last=last)
        return Unwrapped(_without_noise(line))

    def finish(self) -> list[Unwrapped]:
        return [self._release(self._held.pop(stream), b"") for stream in sorted(self._held)]

    def _join(self, stream: str, text: bytes, time: bytes, *, last: bool) -> Unwrapped | None:
        text = (self._held.pop(stream, b"") + text)[: MAX_JOINED_BYTES + 1]
        if last:
            return self._release(text, time)
        self._held[stream] = text
        return None

    @staticmethod
    def _release(text: bytes, time: bytes) -> Unwrapped:
        return Unwrapped(_without_noise(text.replace(b"\n", b" ")), time, len(text) > MAX_JOINED_BYTES)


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
