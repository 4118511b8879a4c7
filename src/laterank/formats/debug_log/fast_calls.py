"""Decodes regular call lines a block at a time, with no Python for each line.

Four numbers change from call to call, and are read where they stand. The text before and after them
repeats, so each distinct pair is validated once by line_parser. Other lines go to that parser.
"""

from dataclasses import dataclass

import numpy as np

from laterank.formats.columnar import buffers
from laterank.formats.columnar.block import Block
from laterank.formats.columnar.buffers import Array
from laterank.formats.columnar.cache import Cache
from laterank.formats.columnar.joined_text import Text
from laterank.formats.debug_log import line_parser
from laterank.formats.debug_log.line_parser import MAX_COUNT, WRITER, Site
from laterank.formats.limits import ABSENT, END_TS_US, FIRST_TS_US, BadLine

# The last four letters u of a call line are in these keys, which is how they are found.
_KEYS = (b" opCount ", b" sendbuff ", b" recvbuff ", b" count ")
_ANY_NUMBERS = b" opCount 0 sendbuff (nil) recvbuff (nil) count 0"
_NIL = int.from_bytes(b"ff (nil)", "little")
# What one unit of a fraction is worth, by its count of digits.
_MICROS = 10 ** np.arange(6, -1, -1)
_EPOCH_DIGITS = 10
_NO_SITE = Site("", 0, "", 0, 0, 0, 0, 0, 0)


@dataclass
class Calls:
    sites: list[Site]
    # position, site (an index into the list), ts, opcount, sendbuff, recvbuff and count.
    columns: dict[str, Array]


class CallReader:
    def __init__(self) -> None:
        self._leads: Cache[tuple[int, ...]] = Cache()
        self._sites: Cache[Site] = Cache()

    def read(self, block: Block, source: Text) -> tuple[Calls | None, Array, Array]:
        """The regular calls, the position of every line, and whether each is one of these calls."""
        text = block.text
        hits, last_hits, all_starts = block.scan(b"u")
        keys = [hits.take(last_hits - 4 + n, mode="clip") - key.index(b"u") for n, key in enumerate(_KEYS)]
        taken = keys[0] > all_starts
        for key, at in zip(_KEYS, keys, strict=True):
            taken &= buffers.has_at(text, at, key)
        if not taken.any():
            return None, all_starts + block.base, taken
        starts, ends, keys = all_starts[taken], hits[last_hits[taken]], [at[taken] for at in keys]
        values = [at + len(key) for key, at in zip(_KEYS, keys, strict=True)]

        opcount, good = buffers.hexadecimals(text, keys[1], keys[1] - values[0])
        sendbuff = _pointers(text, values[1], keys[2], good)
        recvbuff = _pointers(text, values[2], keys[3], good)
        digits = buffers.count_digits(text, values[3])
        count = buffers.decimals(text, values[3] + digits, digits).view(np.int64)
        good &= (digits > 0) & (digits < 16) & (count <= MAX_COUNT)

        ts, writers = self._read_leads(block, starts, keys[0], source)
        head_of, heads = buffers.distinct(text, writers, keys[0])
        tail_of, tails = buffers.distinct(text, values[3] + digits, ends)
        site_of, pairs = buffers.distinct_numbers(head_of * len(tails) + tail_of)
        samples = [heads[pair // len(tails)] + _ANY_NUMBERS + tails[pair % len(tails)] for pair in pairs]
        sites = self._sites.look_up(samples, lambda i: _validate_site(samples[i]))
        good &= np.array([site is not None for site in sites])[site_of]

        columns = {"position": starts + block.base, "site": site_of, "ts": ts, "count": count}
        columns |= {"opcount": opcount, "sendbuff": sendbuff, "recvbuff": recvbuff}
        if not good.all():
            columns = {name: column[good] for name, column in columns.items()}
            taken[np.flatnonzero(taken)[~good]] = False
        return Calls([site or _NO_SITE for site in sites], columns), all_starts + block.base, taken

    def _read_leads(self, block: Block, starts: Array, ends: Array, source: Text) -> tuple[Array, Array]:
        """Each line's time, and where its host begins."""
        lead_of, shapes = buffers.distinct_shapes(block.text, starts, ends)
        places = np.array(self._leads.look_up(shapes, lambda i: _lead_places(shapes[i]))).T
        ts = np.full(len(starts), ABSENT)
        stamped = np.flatnonzero(places[1].take(lead_of))
        if len(stamped):
            stamps = places[:5].take(lead_of[stamped], axis=1)
            stamps[:3] += starts[stamped]
            ts[stamped] = _times_us(block, stamps, source)
        return ts, starts + places[5].take(lead_of)


def _times_us(block: Block, stamps: Array, source: Text) -> Array:
    starts, ends, fraction_ends, digits, epoch_sizes = stamps
    kept = np.minimum(digits, 6)
    micros = buffers.decimals(block.text, fraction_ends - digits + kept, kept).view(np.int64) * _MICROS[kept]
    if epoch_sizes.all():  # As `laterank env` sets them.
        epoch_s = buffers.decimals(block.text, starts + epoch_sizes, _EPOCH_DIGITS)
        epoch_us = epoch_s.view(np.int64) * 10**6
        return np.where((epoch_us >= FIRST_TS_US) & (epoch_us < END_TS_US), epoch_us + micros, ABSENT)
    # With their fractions blanked, the stamps of a second are one text, which is parsed once.
    for count in np.flatnonzero(np.bincount(digits)[1:]) + 1:
        buffers.windows(block.text, f"S{count}")[fraction_ends[digits == count] - count] = b"0" * count
    second_of, seconds = buffers.distinct(block.text, starts, ends)
    zones, zone_of = source.zones_at(starts + block.base)
    pair_of, pairs = buffers.distinct_numbers(second_of * len(zones) + zone_of)
    whole = [
        line_parser.whole_seconds_us(seconds[pair // len(zones)], zones[pair % len(zones)]) for pair in pairs
    ]
    whole_us = np.array(whole)[pair_of]
    return np.where(whole_us == ABSENT, ABSENT, whole_us + micros)


def _lead_places(shape: bytes) -> tuple[int, ...]:
    """The stamp's start and end, its fraction's end and length, its epoch size, and the host's start.

    The epoch size is the stamp's length up to the end of its seconds since 1970, or 0 for a date.
    """
    stamp, host = line_parser.find_stamp(shape)
    if stamp is None:
        return 0, 0, 0, 0, 0, host
    fraction = max(stamp.end("fraction"), 0), len(stamp["fraction"] or b"")
    epoch_size = stamp.end("seconds") - stamp.start() if stamp["seconds"].isdigit() else 0
    return *stamp.span(), *fraction, epoch_size, host


def _pointers(text: Array, starts: Array, ends: Array, good: Array) -> Array:
    values, valid = buffers.hexadecimals(text, ends, ends - starts - 2)
    valid &= buffers.windows(text, "<u2")[starts] == int.from_bytes(b"0x", "little")
    if not valid.all():
        nil = (ends - starts == len(b"(nil)")) & (buffers.windows(text, "<u8")[ends - 8] == _NIL)
        values[nil] = 0
        good &= valid | nil
    return values


def _validate_site(line: bytes) -> Site | None:
    writer = WRITER.match(line)
    try:
        call = writer and line_parser.read_call(line, writer)
    except BadLine:
        return None
    return call.site if call else None
