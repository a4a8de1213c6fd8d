"""Image files as a source, loose or in shards."""

import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.stores import storage, zips
from pipelines.stores.changes import Changes
from pipelines.stores.index import Index
from pipelines.stores.interface import Source
from pipelines.stores.outages import Outages

MAX_GAP, LARGEST_IN_A_SPAN = 2**16, 2**24
"""Small images in a shard that lie no further apart than this gap are fetched in one read."""


class FileSource(Source):
    def __init__(self, index: Index) -> None:
        self.index = index
        self.classes, self.labels, self.sharded = index.classes, index.labels, bool(index.shards)
        self.layout, self.remarks, self.files = index.layout, index.remarks, self
        self.changes, self._outages = Changes(index), Outages(index, self.name)
        self.groups, self.is_medical = index.groups if len(index.groups) else None, index.is_medical

    def name(self, index: int) -> str:
        folder = self._shard(index)[0] if self.sharded else self.index.base
        return os.path.join(folder, self.index.name(index))  # noqa: PTH118 (Path is slow)

    def place(self, index: int) -> tuple[str, str]:
        return (
            (self.shard_of(index), self.index.name(index))
            if self.sharded
            else (self.name(index), "")
        )

    def fingerprint(self) -> str:
        return self.index.fingerprint

    def edition(self) -> str:
        return self.index.edition

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        if not self.sharded:
            return [self._file(self.name(index)) for index in indices]
        if self.index.is_of_zips:
            return [self._member(index) for index in indices]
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

    def notice_changes(self, index: int, found: os.stat_result) -> None:
        """Call this before reading a part of a listed file by other means."""
        if self.sharded:
            self.changes.check_shard(int(self.index.shard[index]), self.shard_of(index))
        else:
            self.changes.note(self.name(index), found)

    def _member(self, index: int) -> Content:
        self.changes.check_shard(int(self.index.shard[index]), self.shard_of(index))
        read = partial(storage.read_part, *self._shard(index))
        try:
            return zips.content_of(read, int(self.index.offset[index]), int(self.index.size[index]))
        except BadImage as bad:
            return bad.with_traceback(None)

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
