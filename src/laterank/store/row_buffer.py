"""Joins small batches of rows, because an insert costs as much as thousands of rows do."""

from collections.abc import Container

import pyarrow as pa

from laterank.model.tables import SCHEMAS, Rows
from laterank.store.arrow import conform
from laterank.store.client import Store

_FEW_ROWS = 128


class RowBuffer:
    def __init__(self) -> None:
        self._pieces: dict[str, list[pa.Table]] = {}
        self.sizes_bytes: dict[str, int] = {}

    @property
    def size_bytes(self) -> int:
        """0 only when the buffer is empty."""
        return sum(self.sizes_bytes.values())

    def add(self, rows: Rows) -> None:
        for name, table in rows.items():
            if table.num_rows:
                # Many small jobs give a chunk each, and every later step would go through them all.
                is_splintered = table.num_rows < _FEW_ROWS * (table.column(0).num_chunks - 1)
                piece = conform(table.combine_chunks() if is_splintered else table, SCHEMAS[name])
                self._pieces.setdefault(name, []).append(piece)
                self.sizes_bytes[name] = self.sizes_bytes.get(name, 0) + piece.get_total_buffer_size()

    def pop(self, names: Container[str]) -> "RowBuffer":
        """Moves these tables to a buffer of their own."""
        taken = RowBuffer()
        for name in [name for name in self._pieces if name in names]:
            taken._pieces[name], taken.sizes_bytes[name] = self._pieces.pop(name), self.sizes_bytes.pop(name)
        return taken

    def flush(self, store: Store, keep: Container[str] = ()) -> None:
        """Inserts all but the tables to keep. If that fails, what was not stored stays for next time."""
        # SCHEMAS lists incidents and jobs late, so a reader who sees one also sees the rows behind it.
        for name in SCHEMAS:
            if name in self._pieces and name not in keep:
                store.insert(name, pa.concat_tables(self._pieces[name], promote_options="default"))
                del self._pieces[name], self.sizes_bytes[name]
