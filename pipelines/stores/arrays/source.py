"""A store as a source. Where it is chunked, each chunk is read once, and kept while in use."""

import hashlib
import importlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import InputError, Problem
from hpc.process import heartbeat
from pipelines.config import Choices
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Split, stores
from pipelines.formats.listing import Listing
from pipelines.stores import storage
from pipelines.stores.arrays.part import Labels, Part, labels_of_texts
from pipelines.stores.index import in_order
from pipelines.stores.interface import Chunks, Source

KEPT_BYTES = 2**29
"""How much of a store a rank keeps in memory. Up to this size, it is shuffled as a folder is."""

LARGEST_CHUNK = 2**28
"""A larger chunk is read in parts, each of which costs as much as the whole."""

FEW_LANES = 8
MOST_BANDS = 512

_decompressors = ThreadPoolExecutor(4, "chunks")
"""Each thread holds a chunk several times over while it reads one, so there are only a few."""


def open_store(path: Path, kind: str, split: Split, choices: Choices) -> "StoreSource":
    listing, module = Listing(choices), importlib.import_module(f"{__package__}.{kind}")
    files, parts = stores.files_of(path, kind, split, listing), []
    for file in files:
        heartbeat.beat(f"{heartbeat.STARTING}: opening {file.name}", alone=True)
        if not (file.is_file() or file.is_dir()):
            raise InputError(f"{file} is not a regular file.")
        try:
            parts += [part for part in module.parts(file, split, listing) if part.rows]
        except (Problem, MemoryError):
            raise
        except Exception as error:  # Each library has its own.
            raise InputError(f"{file} can't be read as {kind}: {_first_line(error)}.") from None
        if file == files[0] and files[1:] and not choices.format and _is_one_image(parts, path):
            listing.remarks.note(
                f"Each file is one image. data.format={kind} reads rows from each."
            )
            parts = [_one_image_each(path, files, partial(module.parts, split=split), choices)]
            break
    if not parts:
        raise InputError(f"{path} holds no images.")
    if choices.root and kind != "parquet" and split == "train":
        listing.remarks.note(f"data.root has no effect on {path}.")
    return StoreSource(files, parts, listing)


def _is_one_image(parts: Sequence[Part], top: Path) -> bool:
    """A square array is, and so is one with few planes that lies in a class's folder."""
    if len(parts) != 1 or parts[0].labels or len(shape := parts[0].shape) not in (2, 3):
        return False
    is_in_a_class = top.is_dir() and len(Path(parts[0].name).relative_to(top).parts) > 2
    return shape[0] == shape[1] or (is_in_a_class and shape[0] <= MOST_BANDS)


def _one_image_each(
    top: Path, files: Sequence[Path], parts_of: Callable[..., Iterator[Part]], choices: Choices
) -> Part:
    def whole(file: Path) -> Any:
        (part,) = parts_of(file, listing=Listing(choices))
        return part.read(0, part.rows)

    inside = [file.relative_to(top).parts[:-1] if top.is_dir() else () for file in files]
    return Part(
        name=str(top),
        rows=len(files),
        row_bytes=0,
        read=lambda start, end: [whole(file) for file in files[start:end]],
        labels=labels_of_texts([next(iter(folders), None) for folders in inside]),
    )


class StoreSource(Source):
    def __init__(self, files: Sequence[Path], parts: Sequence[Part], listing: Listing) -> None:
        self._files, self._parts, self.remarks = files, parts, listing.remarks
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.encoded = parts[0].encoded
        own = [part.labels or Labels([], np.full(part.rows, -1)) for part in parts]
        self.classes, places = in_order(text for each in own for text in each.texts)
        firsts = np.cumsum([0, *(len(each.texts) for each in own)])
        numbers = [
            np.where(n < 0, -1, n + first) for (_, n), first in zip(own, firsts, strict=False)
        ]
        self.labels = places[np.concatenate(numbers)]
        self._kept: OrderedDict[int, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()
        if any(part.chunk_starts for part in parts):
            self._divide_into_chunks()

    def name(self, index: int) -> str:
        part, row = self._find(index)
        return f"{part.name}/{row}"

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
            return [BadImage(f"it can't be decoded: {_first_line(error)}")] * (end - start)

    def _find(self, index: int) -> tuple[Part, int]:
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._parts[number], index - int(self._starts[number])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
