"""Weights & Biases, set up by its own WANDB_ variables."""

import os
from collections.abc import Sequence
from pathlib import Path

import wandb

from train.trackers import Line, Run, scalars


class Tracker:
    def __init__(self, run: Run) -> None:
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "simclr-hpc"),
            name=run.folder.path.name,
            dir=run.folder.path,
            config=run.recipe.learning_settings(),
            allow_val_change=True,
            # It would take over the rank's output, and ask a terminal for a key.
            settings=wandb.Settings(console="off", silent=True, login_timeout=10),
        )
        self._run.define_metric("*", step_metric="step")
        # Its own step counts the lines that it has. Offline, it does not know of earlier attempts.
        self._had, self._seen = self._run.step, 0

    def send(self, lines: Sequence[Line]) -> None:
        for number, line in enumerate(lines, self._seen):
            if number >= self._had:
                self._run.log({"step": line["step"], **scalars(line)}, step=number, commit=True)
        self._seen += len(lines)

    def close(self, results: Sequence[Path] | None) -> None:
        self._run.finish()
