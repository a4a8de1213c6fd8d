"""Trackers. Each follows metrics.jsonl from a thread of its own, so none can hold training up.

A tracker is a module of this package, named in `train.config.Tracker`, with a class `Tracker`.
One that was down is sent all that it missed once it is back, in this attempt or a later one.
"""

import importlib
import logging
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from hpc.process import heartbeat
from hpc.storage import files, history
from hpc.storage.runfolder import FORMAT_VERSION, RunFolder
from train.recipe import TrainingRecipe

log = logging.getLogger(__name__)

SEND_EVERY_S, RETRY_AFTER_S = 5.0, 60.0
PATIENCE_AT_THE_END_S, PATIENCE_AT_A_STOP_S = 60.0, 2.0

Line = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    recipe: TrainingRecipe
    folder: RunFolder
    id: str
    """The run's id in the tracker. It is the same in every attempt."""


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
        self._closing = threading.Event()
        self._results: Sequence[Path] | None = None
        self._threads = []
        for name in dict.fromkeys(recipe.log.trackers):
            run = Run(recipe, folder, _run_id(folder))
            thread = threading.Thread(target=self._follow, args=(name, run), name=name, daemon=True)
            self._threads.append(thread)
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
            if thread.is_alive() and results is not None:
                log.warning(f"{thread.name} does not answer, and may lack the end of the run.")

    def _follow(self, name: str, run: Run) -> None:
        warned = False
        while True:
            last_try = self._closing.is_set()
            try:
                return self._feed(importlib.import_module(f"{__name__}.{name}").Tracker(run), run)
            except Exception as error:  # No error of a tracker may end the run.
                if not warned:
                    cause = str(error).partition("\n")[0][:300]
                    log.warning(f"{name} can't be reached, and training goes on: {cause}")
                warned = True
            if last_try:
                return None
            self._closing.wait(RETRY_AFTER_S)

    def _feed(self, tracker: Tracker, run: Run) -> None:
        offset, closing = 0, False
        if getattr(tracker, "STARTS_OVER", False):  # A long run's past is thinned out for it.
            lines, offset = history.sample(run.folder.metrics)
            tracker.send(lines)
        while not closing:
            closing = self._closing.wait(SEND_EVERY_S)
            while (piece := history.piece_at(run.folder.metrics, offset))[1] > offset:
                lines, offset = piece
                tracker.send(lines)
        tracker.close(self._results)


def scalars(line: Line) -> dict[str, float]:
    """Return a line's figures, named as train/loss and eval/knn_top1 are."""
    group = "train" if "loss" in line else "eval"
    return {f"{group}/{name}": float(value) for name, value in line.items() if name != "step"}


def _run_id(folder: RunFolder) -> str:
    if (stored := files.read_json(folder.tracking)) is None:
        stored = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
        files.write_json(folder.tracking, stored)
    return str(stored["id"])
