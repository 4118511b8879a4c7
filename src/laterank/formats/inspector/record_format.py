"""Inspector's records as a Format."""

import re
from typing import Any

from laterank.formats.inspector.record_filter import INSPECTOR_KEY, KEY_MARKERS, RecordFilter
from laterank.formats.protocol import FilterOptions, Format, FormatDecoder, IdMarkers

# The names that the plugin gives to its folder and files. Their groups are the job's id and the host.
FOLDER_NAME = re.compile(r"nccl-inspector-(.+)")
FOLDER_WITHOUT_JOB = "nccl-inspector-unknown-jobid"
FILE_NAME = re.compile(r"([^.]+)(?:\..*)?-pid\d+\.log(?:[.-]\w+)*")


class Inspector(Format):
    name = "inspector"
    signatures = (b'{"header"', b'_perf":')
    line_markers = KEY_MARKERS
    message_pattern = INSPECTOR_KEY
    line_endings = (rb"\}\}", rb"^\}")
    id_markers = IdMarkers(unique=(b"dump_timestamp_us",))
    checkpoint_key = "records"

    def line_filter(self, options: FilterOptions, state: dict[str, Any]) -> RecordFilter:
        return RecordFilter(options, state)

    def decoder(self) -> FormatDecoder:
        from laterank.formats.inspector.record_decoder import RecordDecoder

        return RecordDecoder()
