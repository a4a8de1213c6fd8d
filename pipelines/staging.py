"""A copy of a source on the node's own disk, made once a node.

It is one file: the images' bytes in order, and then the offset of each, with one more for the end.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from hpc import cache, files, heartbeat
from hpc.errors import InputError
from hpc.once import once
from pipelines import storage
from pipelines.sources import Content, FileSource, Source, Subset

log = logging.getLogger(__name__)

SPARE_BYTES = 100_000_000
_PHASE = f"{heartbeat.STARTING}: copying the images to this node"
_IMAGES_A_TASK = 16


def staged(source: Source, folder: Path) -> Source:
    if isinstance(source, Subset):
        return Subset(staged(source.whole, folder), source.chosen)
    return Staged(source, folder) if isinstance(source, FileSource) else source


class Staged(Source):
    def __init__(self, origin: FileSource, folder: Path) -> None:
        self._origin = origin
        self.classes, self.labels, self.sharded = origin.classes, origin.labels, origin.sharded
        index = origin.index
        path = folder / f"simclr-hpc-{cache.key(os.getuid(), index.edition, index.fingerprint)}"
        try:
            once(path, lambda: path if path.exists() else None, lambda: _copy(origin, path))
        except OSError as error:
            raise InputError(f"data.stage_dir is {folder}: {error.strerror}.") from None
        self._path, self._size = str(path), path.stat().st_size
        table = self._size - 8 * (len(origin) + 1)
        self._offsets = np.memmap(path, "<i8", "r", offset=table).view(np.ndarray)

    def name(self, index: int) -> str:
        return self._origin.name(index)

    def fingerprint(self) -> str:
        return self._origin.fingerprint()

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return [self._fetch(index) for index in indices]

    def fetch_original(self, index: int) -> Content:
        return self._origin.fetch([index])[0]

    def _fetch(self, index: int) -> Content:
        start, end = self._offsets[index : index + 2].tolist()
        if start == end:  # The original knows what is wrong with it.
            return self.fetch_original(index)
        return storage.read_part(self._path, self._size, start, end - start)


def _copy(source: FileSource, path: Path) -> Path:
    with ThreadPoolExecutor(storage.READERS) as pool:
        needed, free = _bytes_in(source, pool), shutil.disk_usage(path.parent).free
        if needed + SPARE_BYTES > free:
            raise InputError(
                f"data.stage_dir is {path.parent}, which has {free / 1e9:,.2f} GB free, and the "
                f"images need {(needed + SPARE_BYTES) / 1e9:,.2f}.\n"
                "Leave it unset, or shrink them with `hpc pack --max-side`."
            )
        log.info(f"Copying {needed / 1e9:,.2f} GB of images to {path}.")
        with files.replacing(path, durable=False) as file:
            _write(file, source, pool)
    return path


def _write(file: IO[bytes], source: FileSource, pool: ThreadPoolExecutor) -> None:
    offsets, count = np.zeros(len(source) + 1, "<i8"), 0
    for tasks in _rounds(len(source)):
        for contents in pool.map(source.fetch, tasks):
            for content in contents:
                size = file.write(content) if isinstance(content, bytes) else 0
                offsets[count + 1], count = offsets[count] + size, count + 1
    file.write(bytes(-file.tell() % 8) + offsets.tobytes())


def _bytes_in(source: FileSource, pool: ThreadPoolExecutor) -> int:
    def sizes(indices: range) -> int:
        return sum(_size(source.name(index)) for index in indices)

    if source.sharded:
        return int(source.index.size.sum())
    return sum(sum(pool.map(sizes, tasks)) for tasks in _rounds(len(source)))


def _size(name: str) -> int:
    try:
        return Path(name).stat().st_size
    except OSError:
        return 0


def _rounds(count: int) -> Iterator[list[range]]:
    """Hand out a little at a time, so that what has been read and not written stays small."""
    tasks = (range(count)[at : at + _IMAGES_A_TASK] for at in range(0, count, _IMAGES_A_TASK))
    while some := list(islice(tasks, 2 * storage.READERS)):
        heartbeat.beat(_PHASE, alone=True)
        yield some
