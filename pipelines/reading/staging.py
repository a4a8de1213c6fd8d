"""A copy of a source on the node's own disk, made once a node.

It is one file: the images' bytes in order, and then the offset of each, with one more for the end.
"""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.storage import cache, files
from hpc.storage.single_writer import find_or_make
from pipelines.reading.sources import Content, FileSource, Source, Subset
from pipelines.reading.storage import READERS, in_parallel, read_part

log = logging.getLogger(__name__)

SPARE_BYTES = 100_000_000
_PHASE = f"{heartbeat.STARTING}: copying the images to this node"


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
            find_or_make(path, lambda: path if path.exists() else None, lambda: _copy(origin, path))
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
        if start == end:  # It could not be copied, and reading the original tells why.
            return self.fetch_original(index)
        return read_part(self._path, self._size, start, end - start)


def _copy(source: FileSource, path: Path) -> Path:
    def sizes(indices: range) -> list[int]:
        heartbeat.beat(_PHASE, alone=True)
        return [_size(source.name(index)) for index in indices]

    each = source.index.size if source.sharded else in_parallel(sizes, len(source), READERS)
    needed, free = int(sum(each)), shutil.disk_usage(path.parent).free
    if needed + SPARE_BYTES > free:
        raise InputError(
            f"data.stage_dir is {path.parent}, which has {free / 1e9:,.2f} GB free, and the "
            f"images need {(needed + SPARE_BYTES) / 1e9:,.2f}.\n"
            "Leave it unset, or shrink them with `hpc pack --max-side`."
        )
    log.info(f"Copying {needed / 1e9:,.2f} GB of images to {path}.")
    offsets = np.zeros(len(source) + 1, "<i8")
    with files.replacing(path, durable=False) as file:
        for count, content in enumerate(in_parallel(source.fetch, len(source), READERS), 1):
            heartbeat.beat(_PHASE, alone=True)
            size = file.write(content) if isinstance(content, bytes) else 0
            offsets[count] = offsets[count - 1] + size
        file.write(bytes(-file.tell() % 8) + offsets.tobytes())
    return path


def _size(name: str) -> int:
    try:
        return Path(name).stat().st_size
    except OSError:
        return 0
