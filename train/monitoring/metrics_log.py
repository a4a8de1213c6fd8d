"""Writing metrics.jsonl, which the trackers read. Only rank 0 does this."""

import contextlib
import json
import threading
from typing import Any

from hpc.storage import history
from hpc.storage.runfolder import RunFolder
from train.settings.recipe import TrainingRecipe
from train.trackers import Followers


class MetricsLog:
    def __init__(self, recipe: TrainingRecipe, folder: RunFolder, step: int) -> None:
        """Drop the lines after `step`, where the run resumes, so that no step is logged twice."""
        self._file = folder.metrics
        self._unwritten = b""
        self._writing = threading.RLock()
        history.cut_after(self._file, step)
        self.scores = history.scores(self._file)
        self.trackers = Followers(recipe, folder)

    def append(self, line: dict[str, Any]) -> None:
        """On a full disk the lines wait in memory, so that training can go on."""
        with self._writing, contextlib.suppress(OSError):
            self._unwritten += json.dumps(line).encode() + b"\n"
            self.flush()

    def flush(self) -> None:
        """The thread that saves calls this too."""
        with self._writing:
            if self._unwritten:
                with self._file.open("ab", buffering=0) as file:
                    while self._unwritten:
                        self._unwritten = self._unwritten[file.write(self._unwritten) :]
