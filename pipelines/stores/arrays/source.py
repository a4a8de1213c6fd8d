"""A store as a source. Where it is chunked, each chunk is read once, and kept while in use."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import Problem
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout
from pipelines.formats.listing import Remarks
from pipelines.stores import storage
from pipelines.stores.arrays.part import Part
from pipelines.stores.interface import Chunks, Source
from pipelines.stores.labels import Labels, in_order, joined

KEPT_BYTES = 2**29
"""How much of a store a rank keeps in memory. Up to this size, it is shuffled as a folder is."""

LARGEST_CHUNK = 2**28
"""A larger chunk is read in parts, each of which costs as much as the whole."""

FEW_LANES = 8

_decompressors = ThreadPoolExecutor(4, "chunks")
"""Each thread holds a chunk several times over while it reads one, so there are only a few."""


class StoreSource(Source):
    def __init__(
        self, files: Sequence[Path], parts: Sequence[Part], layout: Layout, remarks: Remarks
    ) -> None:
        self._files, self._parts, self.layout, self.remarks = files, parts, layout, remarks
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.encoded = parts[0].encoded
        own = [part.labels or Labels([], np.full(part.rows, -1)) for part in parts]
        texts, numbers, _ = joined([each.named(layout.first_label) for each in own])
        self.classes, places = in_order(texts)
        self.labels = places[numbers]
        self._kept: OrderedDict[int, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()
        if any(part.chunk_starts for part in parts):
            self._divide_into_chunks()

    def name(self, index: int) -> str:
        part, row = self._find(index)
        return f"{part.name}/{part.row_names[row] if part.row_names else row}"

    def place(self, index: int) -> tuple[str, str]:
        name, file = self.name(index), self._find(index)[0].file
        return (file, name.removeprefix(file).lstrip("/")) if file else (name, "")

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._starts.tobytes() + self.labels.tobytes())
        digest.update(self.chunks.starts.tobytes() if self.chunks and self.chunks.lanes else b"")
        return digest.hexdigest()[:16]

    def edition(self) -> str:
        digest = hashlib.sha256(repr([part.name for part in self._parts]).encode())
        for file in (each for top in self._files for each in (top, *sorted(top.rglob("*")))):
            digest.update(f"{file.stat().st_ctime_ns} {file.stat().st_size}".encode())
        return digest.hexdigest()[:16]

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        if self.chunks is None:
            parts = np.searchsorted(self._starts, indices, "right").tolist()
            runs = groupby(range(len(indices)), key=lambda at: (parts[at], indices[at] - at))
            spans = ([indices[at] for at in run] for _, run in runs)
            return [row for span in spans for row in self._read(span[0], span[-1] + 1)]
        starts, contents = self.chunks.starts, []
        numbers = (np.searchsorted(starts, indices, "right") - 1).tolist()
        for number, run in groupby(zip(numbers, indices, strict=True), key=lambda pair: pair[0]):
            rows, first = self._chunk(number), int(starts[number])
            contents += [rows[index - first] for _, index in run]
        return contents

    def _divide_into_chunks(self) -> None:
        starts: list[int] = []
        largest = 1.0
        for part, first in zip(self._parts, self._starts.tolist(), strict=False):
            most = max(1, int(LARGEST_CHUNK // max(1, part.row_bytes)))
            for start, end in pairwise([*(part.chunk_starts or range(part.rows)), part.rows]):
                starts += range(first + start, first + end, most)
                largest = max(largest, min(end - start, most) * part.row_bytes)
        fits = sum(part.rows * part.row_bytes for part in self._parts) <= KEPT_BYTES
        # A lane holds two chunks while it goes from one to the next.
        lanes = max(2, int(KEPT_BYTES // (2 * largest)))
        self._most_kept = len(starts) if fits else 2 * lanes
        self.chunks = Chunks(np.array(starts, np.int64), 0 if fits else lanes)
        if not fits and lanes < FEW_LANES:
            self.remarks.note(
                f"The store's chunks take {largest / 1e6:,.0f} MB or more, so a batch mixes only "
                f"{lanes} of them. `hpc pack` writes shards that mix and read better."
            )

    def _chunk(self, number: int) -> Any:
        assert self.chunks
        with self._lock:
            rows = self._kept.pop(number, None)
            if rows is None or (rows.done() and rows.exception()):
                start, end = [*self.chunks.starts[number : number + 2].tolist(), len(self)][:2]
                rows = _decompressors.submit(self._read, start, end)
            self._kept[number] = rows
            if len(self._kept) > self._most_kept:
                self._kept.popitem(last=False)
        return rows.result()

    def _read(self, start: int, end: int) -> Any:
        part, row = self._find(start)
        try:
            return storage.retried(lambda: part.read(row, row + end - start), part.name)
        except (Problem, MemoryError):
            raise
        except Exception as error:  # It is no error of the storage, so the chunk is damaged.
            return [BadImage(f"it can't be decoded: {first_line(error)}")] * (end - start)

    def _find(self, index: int) -> tuple[Part, int]:
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._parts[number], index - int(self._starts[number])


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
