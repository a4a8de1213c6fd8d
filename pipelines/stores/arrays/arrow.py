"""Arrow files, as Hugging Face's `save_to_disk` writes them. Any row can be read alone."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import extras
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Listing, Remarks
from pipelines.stores.arrays import tables
from pipelines.stores.arrays.part import Part

pa = extras.need("pyarrow", "Arrow file")

_FILE_START = b"ARROW1\0\0"
"""In Arrow's file format, the stream comes after this."""


def choose(path: Path, split: Split, listing: Listing, among: object) -> Layout:
    return tables.layout_of(path, _File(path).table, listing)


def parts(path: Path, layout: Layout, remarks: Remarks) -> Iterator[Part]:
    file = _File(path)
    chunk_starts = file.starts if file.is_compressed else []
    yield from tables.parts_of(
        path,
        file.table,
        layout,
        remarks,
        lambda *rows: file.cells(layout.images, *rows),
        chunk_starts,
    )


class _File:
    """The file is mapped only during a read, which touches only the pages that it needs."""

    def __init__(self, path: Path) -> None:
        self._path, self.starts, self.is_compressed = str(path), [0], False
        self._offsets: list[int] = []
        with self._stream() as stream, contextlib.suppress(EOFError):
            schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
            # A batch can't be read without its dictionaries, unless they are taken for numbers.
            self._plain = pa.schema(
                x.with_type(getattr(x.type, "index_type", x.type)) for x in schema
            )
            while True:
                offset, message = stream.tell(), pa.ipc.read_message(stream)
                if message.type == "record batch":
                    batch = pa.ipc.read_record_batch(message, self._plain)
                    self._offsets.append(offset)
                    self.starts.append(self.starts[-1] + len(batch))
                    self.is_compressed |= batch.get_total_buffer_size() > message.body.size
        self.table = tables.Table(schema, self.starts[-1], self._batches)

    def cells(self, column: str | None, start: int, end: int) -> Iterator[Any]:
        with self._stream() as stream:
            while start < end:
                at = int(np.searchsorted(self.starts, start, "right")) - 1
                stream.seek(self._offsets[at])
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(stream), self._plain)
                yield from batch.column(column).slice(start - self.starts[at], end - start)
                start = self.starts[at + 1]

    def _batches(self, names: list[str]) -> Iterator[Any]:
        with self._stream() as stream:
            yield from (batch.select(names) for batch in pa.ipc.open_stream(stream))

    def _stream(self) -> Any:
        stream = pa.memory_map(self._path)
        stream.seek(len(_FILE_START) * (stream.read(len(_FILE_START)) == _FILE_START))
        return stream
