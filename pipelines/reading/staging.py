"""A copy of a source on the node's own disk, made once a node.

It is one file: the images' bytes in order, and then the offset of each, with one more for the end.
An array is kept as an .npy file would have it.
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
from pipelines.decoding import decoders
from pipelines.decoding.conversion import Content
from pipelines.plan import share
from pipelines.stores.files import FileSource
from pipelines.stores.interface import Source
from pipelines.stores.storage import READERS, in_parallel, read_part
from pipelines.stores.subset import Subset

log = logging.getLogger(__name__)

SPARE_BYTES = 100_000_000
_PHASE = f"{heartbeat.STARTING}: copying the images to this node"


def staged(source: Source, folder: Path, stamp: int | None = None) -> Source:
    """`stamp` is the sum of `stamp_of` over the ranks. A copy with another stamp is out of date."""
    if isinstance(source, Subset):
        return Subset(staged(source.whole, folder, stamp), source.chosen)
    if source.in_memory:
        return source
    if source.edition() is None:
        log.warning("data.stage_dir has no effect, since your own data.format reads the images.")
        return source
    return Staged(source, folder, stamp_of(source) if stamp is None else stamp)


def stamp_of(source: Source, rank: int = 0, world_size: int = 1) -> int:
    """Return a number that changes when any loose file in this rank's share is written."""
    if (whole := source.files) is None or whole.sharded:
        return 0  # The edition covers it.
    mine = range(len(whole))[share(len(whole), rank, world_size)]

    def stamps(run: range) -> list[int]:
        heartbeat.beat(f"{heartbeat.STARTING}: looking for changed images", alone=True)
        return [found.st_ctime_ns for at in run if (found := _stat(whole.name(mine[at])))]

    return sum(in_parallel(stamps, len(mine), READERS))


class Staged(Source):
    def __init__(self, origin: Source, folder: Path, stamp: int = 0) -> None:
        self._origin = origin
        self.take_after(origin)
        key = cache.key(os.getuid(), origin.edition(), origin.fingerprint())
        path = folder / f"simclr-hpc-{key}-{cache.key(stamp)[:8]}"
        try:
            find_or_make(path, lambda: path if path.exists() else None, lambda: _copy(origin, path))
            path.chmod(0o600)  # An earlier copy may be open to the node's other users.
        except OSError as error:
            raise InputError(f"data.stage_dir is {folder}: {error.strerror}.") from None
        self.path, self._size = str(path), path.stat().st_size
        table = self._size - 8 * (len(origin) + 1)
        self._offsets = np.memmap(path, "<i8", "r", offset=table).view(np.ndarray)

    def name(self, index: int) -> str:
        return self._origin.name(index)

    def fingerprint(self) -> str:
        return self._origin.fingerprint()

    def original(self) -> Source:
        return self._origin

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return [self._fetch(index) for index in indices]

    def fetch_original(self, index: int) -> Content:
        return self._origin.fetch([index])[0]

    def _fetch(self, index: int) -> Content:
        start, end = self._offsets[index : index + 2].tolist()
        if start == end:  # It could not be copied, and reading the original tells why.
            return self.fetch_original(index)
        return read_part(self.path, self._size, start, end - start)


def _copy(source: Source, path: Path) -> Path:
    for older in path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
        log.info(f"Some images have changed since they were copied to {older}.")
    needed, free = _bytes_in(source), shutil.disk_usage(path.parent).free
    if needed + SPARE_BYTES > free:
        raise InputError(
            f"data.stage_dir is {path.parent}, which has {free / 1e9:,.2f} GB free, and the "
            f"images need {(needed + SPARE_BYTES) / 1e9:,.2f}.\n"
            "Leave it unset, or shrink them with `hpc pack --max-side`."
        )
    log.info(f"Copying {needed / 1e9:,.2f} GB of images to {path}.")
    threads = READERS if isinstance(source, FileSource) else 4
    offsets = np.zeros(len(source) + 1, "<i8")
    with files.replacing(path, durable=False, private=True) as file:
        for count, content in enumerate(in_parallel(source.fetch, len(source), threads), 1):
            heartbeat.beat(_PHASE, alone=True)
            offsets[count] = offsets[count - 1] + file.write(as_staged(content))
        file.write(bytes(-file.tell() % 8) + offsets.tobytes())
    return path


def as_staged(content: Content) -> bytes:
    if isinstance(content, np.ndarray):
        return decoders.as_file(content)
    return content if isinstance(content, bytes) else b""


def _bytes_in(source: Source) -> int:
    """A store's size is estimated from its first images."""

    def sizes(indices: range) -> list[int]:
        heartbeat.beat(_PHASE, alone=True)
        return [found.st_size for at in indices if (found := _stat(source.name(at)))]

    if isinstance(source, FileSource):
        each = source.index.size if source.sharded else in_parallel(sizes, len(source), READERS)
        return int(sum(each))
    first = source.fetch(range(min(16, len(source))))
    return sum(map(len, map(as_staged, first))) * len(source) // len(first)


def _stat(name: str) -> os.stat_result | None:
    try:
        return Path(name).stat()
    except OSError:
        return None
