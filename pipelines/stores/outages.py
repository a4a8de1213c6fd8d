"""Telling a file that is gone for good from one that is only away."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpc.storage import patience
from pipelines.stores.index import Index

WITNESSES = 16
SETTLING_S = 8.0
"""A file counts as gone only once it has been waited for, or its folder left alone, this long."""


class Outages:
    def __init__(self, index: Index, name: Callable[[int], str]) -> None:
        self._index, self._name = index, name
        self._gone: set[Path] = set()

    def is_gone(self, missing: Path, since: float) -> bool:
        """It is only away if its folder is, or if other files all over the set are missing too.

        `since` is when this read began.
        """
        if any(os.path.islink(up) and not os.path.exists(up) for up in missing.parents):  # noqa: PTH110, PTH114
            return False
        nearest = next(up for up in missing.parents if os.path.isdir(up))  # noqa: PTH112
        was_there = self._index.had_folder(missing.parent)
        is_lost = nearest != missing.parent or not os.access(nearest, os.X_OK) or _is_empty(nearest)
        if is_lost and (was_there or (was_there is None and _is_empty(nearest))):
            return False
        others = np.linspace(0, len(self._index) - 1, WITNESSES).astype(int).tolist()
        if not any(os.access(self._name(other), os.R_OK) for other in others):
            return False
        # In a folder that never comes to rest, each file is waited for once.
        left_alone_s = abs(time.time() - nearest.stat().st_ctime)
        has_settled = max(left_alone_s, time.monotonic() - since) >= SETTLING_S
        if has_settled or not patience.limit_s():
            self._gone.add(missing)
        return missing in self._gone


def _is_empty(folder: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        return next(scan, None) is None
    return False
