"""Noticing files that have been written since a run listed them."""

import os
import tarfile
import time

import numpy as np

from hpc.errors import Problem
from pipelines.stores import storage, zips
from pipelines.stores.index import Index

SHARD_CHECK_S = 30.0


class Changes:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.are_seen = False
        """Whether a file that was read has been written, or only touched, since the listing."""

        self._shards: dict[int, tuple[float, int]] = {}
        """When each shard was last looked at, and the time of change that it had then."""

    def note(self, path: str, found: os.stat_result) -> None:
        """A copy or a chmod changes only one of the two times, and a wrong clock only the other."""
        self.are_seen |= min(found.st_mtime_ns, found.st_ctime_ns) > self._index.listed_ns

    def check_shard(self, number: int, path: str) -> None:
        """A shard that was written again can be read only if its images lie where they did."""
        looked_at, checked = self._shards.get(number, (-SHARD_CHECK_S, self._index.listed_ns))
        if number in self._shards and time.monotonic() - looked_at < SHARD_CHECK_S:
            return
        changed = storage.retried(lambda: os.stat(path), path).st_ctime_ns  # noqa: PTH116
        if changed > checked and not storage.retried(
            lambda: self._is_as_listed(number, path), path
        ):
            raise Problem(f"{path} has changed since it was indexed. Put the old one back.")
        self._shards[number] = time.monotonic(), max(changed, checked)

    def _is_as_listed(self, number: int, path: str) -> bool:
        index = self._index
        own = np.flatnonzero(index.shard == number).tolist()
        if index.is_of_zips:
            return {(index.offset[at], index.size[at]) for at in own} <= zips.places_in(path)
        try:
            with tarfile.open(path, "r:") as tar:
                found = {(each.name, each.offset_data, each.size) for each in tar}
                links = {each.name for each in tar if each.islnk()}
        except tarfile.TarError:
            return False
        return all(
            (index.name(at), index.offset[at], index.size[at]) in found or index.name(at) in links
            for at in own
        )
