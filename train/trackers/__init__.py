"""Trackers. Each follows metrics.jsonl from a thread of its own, so none can hold training up.

A tracker is a module of this package, named in the settings, with a class `Tracker`.
One that was down is sent all that it missed once it is back, in this attempt or a later one.
If the run ends first, tracking.json says so, and `hpc track` sends the rest.
"""

import contextlib
import importlib
import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from hpc.errors import InputError
from hpc.process import credentials, heartbeat
from hpc.storage import files, history, tracking
from hpc.storage.runfolder import RunFolder
from train.data.privacy import Privacy
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

SEND_EVERY_S, RETRY_AFTER_S = 5.0, 60.0
PATIENCE_AT_THE_END_S, PATIENCE_AT_A_STOP_S = 60.0, 2.0

CLIENT_DEFAULTS = {
    # The clients would report to their makers, whichever server the user has named.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # They would print the server's address, with any password in it.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_SILENT": "true",
    # MLflow's own seven retries take four minutes, which is longer than the end of a run waits.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}
"""The clients read some of these when they are imported."""

Line = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    recipe: TrainingRecipe
    folder: RunFolder
    id: str
    """The run's id in the tracker. It is the same in every attempt."""

    @cached_property
    def privacy(self) -> Privacy:
        return Privacy.of(self.folder.path)

    @property
    def name(self) -> str:
        return self.privacy.name(self.folder.path.name)


class Tracker(Protocol):
    def __init__(self, run: Run) -> None:
        """Connect to the run, or make it."""

    def send(self, lines: Sequence[Line]) -> None:
        """Send lines of metrics.jsonl. After connecting it gets all, and must skip those sent
        before."""

    def close(self, results: Sequence[Path] | None) -> None:
        """`results` are the files of a run that has completed."""


class Followers:
    def __init__(self, recipe: TrainingRecipe, folder: RunFolder) -> None:
        self._folder = folder
        self._closing = threading.Event()
        self._results: Sequence[Path] | None = None
        self._behind = dict.fromkeys(map(str, recipe.log.trackers), "it does not answer")
        """Why each tracker lacks a part of the run, until it has been closed."""

        self._threads = [
            threading.Thread(target=self._follow, args=(name, recipe), name=name, daemon=True)
            for name in self._behind
        ]
        for thread in self._threads:
            thread.start()

    def close(self, results: Sequence[Path] | None) -> None:
        self._results = results
        self._closing.set()
        patience_s = PATIENCE_AT_A_STOP_S if results is None else PATIENCE_AT_THE_END_S
        deadline = time.monotonic() + patience_s
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                heartbeat.beat(f"waiting for {thread.name}", alone=True)
                thread.join(0.5)
        behind = dict(self._behind)
        if self._threads:
            with contextlib.suppress(OSError, InputError):  # The threads have reported it.
                tracking.note_behind(self._folder, behind)
        if behind and results is not None:
            log.warning(tracking.in_words(self._folder, behind))

    def _follow(self, name: str, recipe: TrainingRecipe) -> None:
        warned = False
        while True:
            last_try = self._closing.is_set()
            try:
                tracker = connect(name, recipe, self._folder)
                feed(tracker, self._folder, self._closing)
                tracker.close(self._results)
            except Exception as error:  # No error of a tracker may end the run.
                cause = self._behind[name] = credentials.cause_of(error)
            else:
                del self._behind[name]
                return
            if last_try:
                return
            if not (warned or self._closing.is_set()):
                log.warning(f"{name} can't be reached, and training goes on: {cause}.")
            warned = True
            self._closing.wait(RETRY_AFTER_S)


def connect(name: str, recipe: TrainingRecipe, folder: RunFolder) -> Tracker:
    for variable, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    run = Run(recipe, folder, tracking.run_id(folder))
    tracker: Tracker = importlib.import_module(f"{__name__}.{name}").Tracker(run)
    return tracker


def feed(tracker: Tracker, folder: RunFolder, closing: threading.Event | None = None) -> None:
    """Send all of metrics.jsonl. Given an event, also send what is added until that is set."""
    offset, is_last = 0, False
    if getattr(tracker, "STARTS_OVER", False):  # A long run's past is thinned out for it.
        lines, offset = history.sample(folder.metrics)
        tracker.send(lines)
    while not is_last:
        is_last = closing is None or closing.wait(SEND_EVERY_S)
        while (piece := history.piece_at(folder.metrics, offset))[1] > offset:
            lines, offset = piece
            tracker.send(lines)


def scalars(line: Line) -> dict[str, float]:
    """Return a line's numbers, named as train/loss and eval/knn_top1 are."""
    group = "train" if "loss" in line else "eval"
    return {
        f"{group}/{name}": float(value)
        for name, value in line.items()
        if name != "step" and isinstance(value, int | float)
    }


def results_of(folder: RunFolder, scratch: Path) -> list[Path]:
    """Return the files to upload: the report, the scores, and all that is in `scratch`."""
    if scores := files.read_json(folder.scores):
        files.write_json(scratch / folder.scores.name, Privacy.of(folder.path).score(scores))
    # A report that names no generator is from a release that put secrets in it.
    is_safe = '<meta name="generator"' in files.read_or_empty(folder.report)
    return [folder.report] * is_safe + sorted(scratch.iterdir())
