"""Telling a file that is gone for good from one that is only away."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpc.storage import patience
from pipelines.datasets.index import Index

WITNESSES = 16
SETTLING_S = 8.0
"""A file counts as gone only once its folder has been left alone for this long."""


class Outages:
    def __init__(self, index: Index, name: Callable[[int], str]) -> None:
        self._index, self._name = index, name
        self._missed_at: dict[Path, float] = {}

    def is_gone(self, missing: Path) -> bool:
        """It is only away if its folder is, or if other files all over the set are missing too."""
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
        return self._has_settled(nearest) if patience.limit_s() else True

    def _has_settled(self, folder: Path) -> bool:
        """A folder that never comes to rest counts as settled, for a while after the first wait."""
        now = time.time()
        if abs(now - folder.stat().st_ctime) >= SETTLING_S:
            self._missed_at.pop(folder, None)
            return True
        if now - self._missed_at.setdefault(folder, now) > 2 * SETTLING_S:
            self._missed_at[folder] = now
        return now - self._missed_at.get(folder, now) >= SETTLING_S


def _is_empty(folder: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        return next(scan, None) is None
    return False
