"""What the rest of laterank knows about an input: how to recognise it, filter it on the node and decode it.

GPU nodes import every Format, so a Format imports its decoder, which needs numpy and pyarrow, only on demand.
Each method has a default that does nothing. A Format overrides those that apply to it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from laterank.formats.filtered import Collector, Place
from laterank.formats.prefixes import Unwrapped

if TYPE_CHECKING:
    from laterank.formats.columnar.arrow_rows import RareRows
    from laterank.formats.columnar.joined_text import Text
    from laterank.model.tables import Rows

# Filters make several passes over a block of lines, so a block should fit in the CPU's cache.
# One that is as large as the tailer's reads need not be copied out of them.
FILTER_BLOCK_BYTES = 512 * 1024


class FilterOptions(NamedTuple):
    # Keep only what this host wrote. None keeps everything.
    own_host: str | None = None
    # The share of collectives to keep.
    sample: float = 1.0
    # The file's name shows that only an NCCL plugin writes to it.
    plugin_only: bool = False


class Finding(NamedTuple):
    """One line of `laterank doctor`. Only a fault means that something the user expects is missing."""

    level: Literal["ok", "note", "fault"]
    text: str


@dataclass(frozen=True)
class IdMarkers:
    """Text that shows which lines go into a file's id. A change gives new ids to files already stored."""

    # The line holds a value that no other run has, so the id is final from there on.
    unique: tuple[bytes, ...] = ()
    # The line names the process that wrote it. Only the first such line counts.
    writer: tuple[bytes, ...] = ()
    # The line reports a failure, which may be all that tells two runs apart.
    failure: tuple[bytes, ...] = ()
    # A line is hashed only up to here, because it may be shipped before the rest is written.
    cut_at: tuple[bytes, ...] = ()


class LineFilter:
    """Picks one format's lines out of one file. All but `take_line` serve speed, or records of many lines."""

    @property
    def idle(self) -> bool:
        """False in the middle of a record, when the filter must be shown every line."""
        return True

    def take_line(self, line: Unwrapped, place: Place, out: Collector) -> int:
        """Keeps or refuses what is this format's in the line, and returns how many offsets that used."""
        return 0

    def take_block(self, block: bytes, place: Place, out: Collector) -> int:
        """Takes all the lines at once and returns their count, or takes none and returns 0."""
        return 0

    def label_lines(self, block: bytes) -> Sequence[object]:
        """A label or None for each line, or nothing. Lines with a label are offered to `take_labelled`."""
        return ()

    def take_labelled(
        self, block: bytes, start: int, labels: list[Any], place: Place, out: Collector
    ) -> Place:
        """Takes some of the consecutive lines from `start` on, and returns the place after them."""
        return place

    def finish(self, out: Collector) -> None:
        """Stops waiting for further lines."""

    def state(self) -> dict[str, Any]:
        """JSON for the agent's checkpoint."""
        return {}


class FormatDecoder:
    """Turns shipped lines into rows. The rows must not depend on how the lines are batched."""

    # Lines that are decoded a second time give their rows again. Such a decoder may get several jobs at once.
    is_repeatable = False

    def decode(self, text: "Text", rare: "RareRows") -> "Rows":
        """Returns the large tables that have rows, and adds events, topology and rejects to `rare`."""
        raise NotImplementedError

    def gpu_of(self, job: str, host: str, pid: int, comm: str, rank: int) -> str | None:
        """The bus id of a rank's GPU, if the lines so far have given it."""
        return None

    def forget(self, job: str) -> None:
        """Drops the state of a job that has ended."""

    def snapshot(self) -> bytes:
        return b""

    def restore(self, snapshot: bytes) -> None:
        """Takes a snapshot that was not empty."""


class Format:
    # The `kind` of its chunks in frames. It is saved, so it never changes.
    name: str
    # Text that has one of these is taken for this format's, even if it is too long or damaged to be read.
    signatures: tuple[bytes, ...] = ()

    # Formats that are lines in a file, possibly among other output.
    # The filter is shown only the lines that have one of these, unless it is in the middle of a record.
    line_markers: tuple[bytes, ...] = ()
    # A stricter test than `signatures`, for the output of containers.
    message_pattern: re.Pattern[bytes] | None = None
    # Patterns for the end of a complete line. A file's last line is shipped without its line feed if it fits.
    line_endings: tuple[bytes, ...] = ()
    id_markers = IdMarkers()
    # The key of the filter's state in checkpoints, where it is not `name`.
    checkpoint_key: str | None = None

    # Formats that are a whole file. The agent holds a document in memory, and refuses a larger one.
    max_document_bytes = 64 << 20

    def recognises(self, text: bytes) -> bool:
        return any(signature in text for signature in self.signatures)

    def line_filter(self, options: FilterOptions, state: dict[str, Any]) -> LineFilter | None:
        return None

    def is_document(self, path: str, head: bytes) -> bool:
        """Whether the file goes to `reduce_document`, and not to the line filters.

        `head` is its first KiB, decompressed. Of a file that is being written it may be only 8 bytes.
        """
        return False

    def reduce_document(self, path: str, document: bytes, options: FilterOptions, out: Collector) -> None:
        """Keeps the lines that stand for the document, or refuses it. It may be cut short or damaged."""

    def decoder(self) -> FormatDecoder | None:
        """None if nothing of this format is ever shipped."""
        return None
