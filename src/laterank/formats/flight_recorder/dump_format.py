"""A Flight Recorder dump as a Format: one file for each rank, reduced on the node to one line of JSON."""

import re
from typing import Any

from laterank.formats.filtered import Collector, Place
from laterank.formats.flight_recorder.dump_process import DumpReader
from laterank.formats.flight_recorder.dump_summary import NotADump
from laterank.formats.limits import MAX_RANKS
from laterank.formats.prefixes import Unwrapped
from laterank.formats.protocol import FilterOptions, Format, FormatDecoder, LineFilter

_PICKLE = re.compile(rb"\x80[\2-\5]")
_PICKLED_KEY = re.compile(
    rb"pg_config|pg_status|nccl_comm_state|entries.*(?:frames|record_id|pg_id)", re.DOTALL
)
_JSON = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*+\{\s*+"(?:comm_lib_version|entries|nccl_\w++|pg_config|pg_status|version)"'
    rb'.*?"(?:pg_config|pg_status|collective_seq_id|record_id|frames)"',
    re.DOTALL,
)
_NAMED_LIKE_A_DUMP = re.compile(r"(?:trace|dump)\w*?[_-]?\d+(?:\.\w+)*$")
# PyTorch appends the rank to a prefix. People add endings, and a browser adds " (1)".
_RANK_IN_NAME = re.compile(r"(?<!\d)(\d{1,7})(?: \(\d+\))?(?:\.[A-Za-z]\w*)*$")
_NO_RANK = "a dump does not say whose it is, so its file name must end in the rank, as PyTorch writes it"
# In JSON, in JSON that was quoted again, or as Python prints it.
_KEY_IN_TEXT = re.compile(rb"""(?:pg_config|collective_seq_id)\\?["']\s*+:\s*+[{\d]""")
_NOT_ALONE = "it holds a Flight Recorder dump, which is read only as a pickle or JSON with nothing around it"


class _StrayDumps(LineFilter):
    """Refuses the first dump in a file that is not one, such as a dump that was pasted into a note."""

    def __init__(self, has_refused: bool) -> None:
        self._has_refused = has_refused

    def take_line(self, line: Unwrapped, place: Place, out: Collector) -> int:
        if self._has_refused or not _KEY_IN_TEXT.search(line.text):
            return 0
        self._has_refused = True
        out.refuse(place, _NOT_ALONE)
        return 1

    def state(self) -> dict[str, Any]:
        return {"has_refused": self._has_refused}


class FlightRecorder(Format):
    name = "flight_recorder"
    signatures = line_markers = (b"pg_config", b"collective_seq_id")
    max_document_bytes = 32 << 20

    def __init__(self) -> None:
        self._reader = DumpReader()

    def line_filter(self, options: FilterOptions, state: dict[str, Any]) -> LineFilter:
        return _StrayDumps(state.get("has_refused", False))

    def is_document(self, path: str, head: bytes) -> bool:
        if _PICKLE.match(head):
            return bool(_PICKLED_KEY.search(head) or _NAMED_LIKE_A_DUMP.search(path.rpartition("/")[2]))
        return bool(_JSON.match(head))

    def reduce_document(self, path: str, document: bytes, options: FilterOptions, out: Collector) -> None:
        rank = _RANK_IN_NAME.search(path.rpartition("/")[2])
        try:
            # A damaged file is refused for its damage, whatever its name.
            line = self._reader.summary_line(document, int(rank[1]) if rank else 0)
            if not rank or int(rank[1]) >= MAX_RANKS:
                raise NotADump(_NO_RANK)
        except NotADump as error:
            out.refuse(Place(0, 1), str(error))
        else:
            out.keep(self.name, line, Place(0, 1))

    def decoder(self) -> FormatDecoder:
        from laterank.formats.flight_recorder.dump_decoder import DumpDecoder

        return DumpDecoder()
