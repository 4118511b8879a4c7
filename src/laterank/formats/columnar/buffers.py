"""Reads the same field of many lines at once, straight from their bytes."""

from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from stringzilla import translate

from laterank.formats.limits import ABSENT

Array = npt.NDArray[Any]
_T = TypeVar("_T")

_ZERO = ord("0")
# For each count of digits, the mask that keeps the last so many bytes of a window.
_KEEP = np.tri(17, 16, -1, dtype=np.uint8)[:, ::-1] * np.uint8(255)
_KEEP_8 = np.ascontiguousarray(_KEEP[:9, 8:]).view("<u8")[:, 0]
_KEEP_16 = np.ascontiguousarray(_KEEP).view("V16")[:, 0]
_NIBBLES = bytes(b"0123456789abcdef".find(byte) % 256 for byte in range(256))
_TO_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
_EVERY_BYTE = 0x0101010101010101
_MERGES = [
    (np.uint64(mask), np.uint64((factor << bits) + 1), np.uint64(bits))
    for mask, factor, bits in (
        (0x0F * _EVERY_BYTE, 10, 8),
        (0x00FF00FF00FF00FF, 100, 16),
        (0xFFFF0000FFFF, 10_000, 32),
    )
]


def windows(text: Array, dtype: str) -> Array:
    """A view in which item i starts at byte i, so that one index fetches several bytes."""
    return np.ndarray((len(text) - np.dtype(dtype).itemsize + 1,), dtype, text, strides=(1,))


def _slices(text: Array, starts: Array, ends: Array) -> pa.Array:
    """Nothing is copied: every other item of the array is null, and is the gap after a slice."""
    bounds = np.empty(2 * len(starts) + 1, np.int32)
    bounds[0:-1:2], bounds[1::2], bounds[-1] = starts, ends, len(text)
    every_other = pa.py_buffer(b"\x55" * (len(starts) // 4 + 1))
    buffers = [every_other, pa.py_buffer(bounds), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), 2 * len(starts), buffers)


def _distinct_items(items: pa.Array, step: int = 1) -> tuple[Array, list[bytes]]:
    encoded = items.dictionary_encode()
    codes = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(items))[::step]
    return codes.astype(np.intp), encoded.dictionary.to_pylist()


def distinct(text: Array, starts: Array, ends: Array) -> tuple[Array, list[bytes]]:
    """Each slice's index among the distinct slices, and those. The slices must be in order and apart."""
    return _distinct_items(_slices(text, starts, ends), 2)


def to_shape(text: bytes) -> bytes:
    """The text with every digit made 0: equal for texts that differ only in their numbers' values."""
    shape: bytes = translate(text, _TO_SHAPE)
    return shape


def distinct_shapes(text: Array, starts: Array, ends: Array) -> tuple[Array, list[bytes]]:
    """As `distinct`, for the slices' shapes."""
    _, bounds, packed = _slices(text, starts, ends).drop_null().buffers()
    buffers = [None, bounds, pa.py_buffer(translate(memoryview(packed), _TO_SHAPE))]
    return _distinct_items(pa.Array.from_buffers(pa.binary(), len(starts), buffers))


def first_of_each(codes: Array, count: int) -> Array:
    first = np.empty(count, np.intp)
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    return first


def has_at(text: Array, starts: Array, literal: bytes) -> Array:
    """Whether the literal, of at most 16 bytes, stands at each position."""
    masks, wanted = (
        np.frombuffer(each.ljust(16, b"\0"), "<u8") for each in (b"\xff" * len(literal), literal)
    )
    words = windows(text, "V16")[starts].view("<u8")
    found: Array = (words[::2] & masks[0] == wanted[0]) & (words[1::2] & masks[1] == wanted[1])
    return found


def decimals(text: Array, ends: Array, sizes: Array | int) -> Array:
    """The values of what is known to be digits: 0 for none, and modulo 2**64."""
    longest = np.max(sizes, initial=0)
    if longest <= 8:
        return _eight_digits(windows(text, "<u8")[ends - 8] & _KEEP_8.take(sizes))
    words = windows(text, "V16")[ends - 16].view("<u8")
    if np.min(sizes) < 16:
        words &= _KEEP_16.take(np.broadcast_to(sizes, ends.shape), mode="clip").view("<u8")
    eights = _eight_digits(words)
    values: Array = eights[..., ::2] * np.uint64(10**8) + eights[..., 1::2]
    if longest > 16:
        values += decimals(text, ends - 16, np.maximum(sizes - 16, 0)) * np.uint64(10**16)
    return values


def _eight_digits(words: Array) -> Array:
    """Overwrites each word with its value. Neighbouring digits merge into pairs, fours and eights."""
    for mask, factor, bits in _MERGES:
        words &= mask
        words *= factor
        words >>= bits
    return words


def hexadecimals(text: Array, ends: Array, sizes: Array) -> tuple[Array, Array]:
    """The values, and whether each is 1 to 16 hex digits."""
    # `translate` is several times faster than numpy's `take`, which first widens every byte to an index.
    nibbles = np.frombuffer(translate(windows(text, "V16")[ends - 16].tobytes(), _NIBBLES), np.uint8)
    nibbles = nibbles & _KEEP_16.take(sizes, mode="clip").view(np.uint8)
    halves = nibbles.view("<u8")
    valid = ((halves[::2] | halves[1::2]) & np.uint64(0xF0 * _EVERY_BYTE) == 0) & (sizes > 0) & (sizes <= 16)
    pairs = nibbles.view("<u2")
    return ((pairs << 4) | (pairs >> 8)).astype(np.uint8).view(">u8").astype(np.uint64), valid


def count_digits(text: Array, starts: Array) -> Array:
    """How many digits follow each position; 0 if there are 16 or more."""
    window = windows(text, "V16")[starts].view(np.uint8).reshape(-1, 16)
    return np.asarray((window - np.uint8(_ZERO) > 9).argmax(axis=1))


def distinct_numbers(values: Array) -> tuple[Array, list[int]]:
    """Each value's index among the distinct values, and those in the order of their first appearance."""
    encoded = pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)]).dictionary_encode()
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_numpy().tolist()


def recode(parts: list[tuple[list[_T], dict[str, Array]]], name: str) -> list[_T]:
    """Each part's column indexes the part's own list. Makes them all index one list, and returns it."""
    codes: dict[_T, int] = {}
    for values, columns in parts:
        columns[name] = np.array([codes.setdefault(value, len(codes)) for value in values], np.intp)[
            columns[name]
        ]
    return list(codes)


def join_in_order(parts: list[dict[str, Array]]) -> dict[str, Array]:
    """Joins columns by rising `position`. All parts but the last follow one another already.

    A column that a part lacks is ABSENT in its rows. One that no row has may be left out.
    """
    filled = [part for part in parts if len(part["position"])]
    if len(filled) <= 1:
        return filled[0] if filled else parts[-1]
    columns = {
        name: np.concatenate(
            [part[name] if name in part else np.full(len(part["position"]), ABSENT) for part in filled]
        )
        for name in dict.fromkeys(name for part in filled for name in part)
    }
    if not len(parts[-1]["position"]):
        return columns
    order = np.argsort(columns["position"], kind="stable")
    return {name: column[order] for name, column in columns.items()}
