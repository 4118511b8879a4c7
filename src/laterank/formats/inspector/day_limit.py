"""Limits the days that one file's records may fall on, because the store keeps files for each day."""

import msgspec
import numpy as np

from laterank.formats.columnar.buffers import Array
from laterank.formats.columnar.joined_text import Text
from laterank.formats.limits import BYTES_PER_FURTHER_DAY, FREE_DAYS

TOO_MANY_DAYS = (
    f"the file's records fall on too many days: {FREE_DAYS}, and one more for each "
    f"{BYTES_PER_FURTHER_DAY >> 10} KiB, are read. Check the host's clock"
)
_DAY_US = 86_400 * 10**6
_MOST_FILES = 2**18
_NO_FILES: dict[int, list[int]] = {}


class DayLimit(msgspec.Struct):
    # By job and file.
    days: dict[str, dict[int, list[int]]] = {}

    def refused(self, text: Text, positions: Array, ts: Array) -> Array:
        """Whether each record would open a day too many. The records are in the order of the text."""
        # Nearly always, every file has had the one day of all these records before.
        if (today := int(ts.min()) // _DAY_US) == ts.max() // _DAY_US and all(
            today in self.days.get(each.job, _NO_FILES).get(each.file_id, ()) for each in text.chunks
        ):
            return np.zeros(len(ts), bool)
        day, chunk_of = ts // _DAY_US, text.chunks_at(positions)
        starts = np.flatnonzero(np.append(True, (day[1:] != day[:-1]) | (chunk_of[1:] != chunk_of[:-1])))
        ends = np.append(starts[1:], len(day))
        refused = np.zeros(len(day), bool)
        runs = zip(chunk_of[starts].tolist(), day[starts].tolist(), strict=True)
        for run, (chunk, today) in enumerate(runs):
            origin = text.chunks[chunk]
            files = self.days.setdefault(origin.job, {})
            if today in files.get(origin.file_id, ()):
                continue
            days, start, end = files.setdefault(origin.file_id, []), starts[run], ends[run]
            if len(files) > _MOST_FILES:
                del files[next(iter(files))]
            if len(days) >= FREE_DAYS:
                allowed = FREE_DAYS + text.offsets_at(positions[start:end]) // BYTES_PER_FURTHER_DAY
                refused[start:end] = allowed <= len(days)
            if not refused[end - 1]:
                days.append(today)
        return refused
