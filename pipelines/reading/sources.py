"""Opening a source, and the sources that are files or published sets."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpc.settings.config import RunConfig
from pipelines.config import NO_CHOICES, Choices, Location
from pipelines.decoding.conversion import Content as Content
from pipelines.decoding.conversion import sample_of as sample_of
from pipelines.decoding.images import BadImage
from pipelines.formats import Split, inputs, published
from pipelines.stores import index, published_files, storage
from pipelines.stores.arrays.source import open_store
from pipelines.stores.changes import Changes
from pipelines.stores.dataset import open_dataset
from pipelines.stores.index import Index
from pipelines.stores.interface import Source as Source
from pipelines.stores.outages import WITNESSES as WITNESSES
from pipelines.stores.outages import Outages

MAX_GAP, LARGEST_IN_A_SPAN = 2**16, 2**24
"""Small images in a shard that lie no further apart than this gap are fetched in one read."""


def open_source(
    location: Location, split: Split, choices: Choices = NO_CHOICES, run: RunConfig | None = None,
    *, most: int | None = None,
) -> Source:  # fmt: skip
    """`run` has the user's code. With `most`, only so many files are listed, which is quick."""
    if choices.is_users_own:
        return open_dataset(location, split, choices, run or RunConfig())
    is_told = isinstance(location, Path) and choices.format
    if not is_told and (files := published.find(location, split)):
        return ArraySource(files, f"{location} {split}")
    assert isinstance(location, Path)
    if kind := inputs.store_kind(location, choices):
        return open_store(location, kind, split, choices)
    if most:
        return FileSource(index.uncached(location, split, choices, most))
    return FileSource(index.cached(location, split, choices))


class ArraySource(Source):
    """A small published set, all in memory."""

    encoded, in_memory = False, True

    def __init__(self, files: published.Files, title: str) -> None:
        self._title = title
        self._pixels, self.labels, self.classes = published_files.read(files)

    def name(self, index: int) -> str:
        return f"{self._title} {index}"

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return [self._pixels[index] for index in indices]

    def fingerprint(self) -> str:
        return hashlib.sha256(self._pixels.data).hexdigest()[:16]


class FileSource(Source):
    """Image files, loose or in shards."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.classes, self.labels, self.sharded = index.classes, index.labels, bool(index.shards)
        self.remarks = index.remarks
        self.changes, self._outages = Changes(index), Outages(index, self.name)

    def name(self, index: int) -> str:
        folder = self._shard(index)[0] if self.sharded else self.index.base
        return os.path.join(folder, self.index.name(index))  # noqa: PTH118 (Path is slow)

    def fingerprint(self) -> str:
        return self.index.fingerprint

    def edition(self) -> str:
        return self.index.edition

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        if not self.sharded:
            return [self._file(self.name(index)) for index in indices]
        contents: list[Content] = []
        offset, size = self.index.offset, self.index.size
        for span in self._spans(indices):
            if size[span[0]] > storage.MAX_FILE_BYTES:
                contents.append(BadImage(f"it has over {storage.MAX_FILE_BYTES:,} bytes"))
                continue
            self.changes.check_shard(int(self.index.shard[span[0]]), self._shard(span[0])[0])
            start, end = int(offset[span[0]]), int(offset[span[-1]] + size[span[-1]])
            part = storage.read_part(*self._shard(span[0]), start, end - start)
            contents += [part[offset[i] - start : offset[i] - start + size[i]] for i in span]
        return contents

    def shard_of(self, index: int) -> str:
        return self._shard(index)[0]

    def _spans(self, indices: Sequence[int]) -> Iterator[list[int]]:
        shard, offset, size = self.index.shard, self.index.offset, self.index.size
        span: list[int] = []
        for each in indices:
            last = span[-1] if span else each
            gap = offset[each] - offset[last] - size[last]
            is_near = shard[each] == shard[last] and 0 <= gap <= MAX_GAP
            if span and not (is_near and max(size[each], size[last]) <= LARGEST_IN_A_SPAN):
                yield span
                span = []
            span.append(each)
        if span:
            yield span

    def _shard(self, index: int) -> tuple[str, int]:
        name, size = self.index.shards[self.index.shard[index]]
        return f"{self.index.base}/{name}", size

    def _file(self, path: str) -> Content:
        began = time.monotonic()
        try:
            return storage.read_file(
                path, lambda: self._outages.is_gone(Path(path), began), self.changes.note
            )
        except BadImage as bad:
            return bad.with_traceback(None)


class Subset(Source):
    def __init__(self, whole: Source, chosen: NDArray[np.int64]) -> None:
        self.whole, self.chosen = whole, chosen
        self.take_after(whole)
        self.labels = whole.labels[chosen]
        if whole.chunks:
            starts = np.unique(np.searchsorted(chosen, whole.chunks.starts))
            self.chunks = whole.chunks._replace(starts=starts[starts < len(chosen)])

    def name(self, index: int) -> str:
        return self.whole.name(int(self.chosen[index]))

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return self.whole.fetch(self.chosen[list(indices)].tolist())

    def fetch_original(self, index: int) -> Content | None:
        return self.whole.fetch_original(int(self.chosen[index]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.whole.fingerprint().encode() + self.chosen.tobytes())
        return digest.hexdigest()[:16]
