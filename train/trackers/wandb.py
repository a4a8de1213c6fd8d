"""Weights & Biases, set up by its own WANDB_ variables."""

import atexit
import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import psutil
import wandb

from train import trackers
from train.trackers import Line, Run, scalars

ONLY_WHAT_WE_SEND = {
    # It would send the rank's output, its command line and Slurm's variables, which may hold
    # tokens, and also the code, the git remote and the list of packages.
    "console": "off",
    "x_disable_meta": True,
    "save_code": False,
    "disable_git": True,
    "x_save_requirements": False,
}


class Tracker:
    def __init__(self, run: Run) -> None:
        self._ours = run
        self._next = 0
        """The number that the server must count as its next, once it has all that was sent."""

        # The client's logs repeat the server's address, with any password in it.
        (run.folder.path / "wandb").mkdir(mode=0o700, exist_ok=True)
        self._open()

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            # W&B's own step must grow with each line, and a step's scores follow its loss.
            number = 2 * line["step"] + ("loss" not in line)
            if number >= max(self._had, self._next):
                self._run.log({"step": line["step"], **scalars(line)}, step=number, commit=True)
                self._next = number + 1
        if self._gave_up.is_set():
            self._finish()
            raise ConnectionError("the server has refused the metrics, or has stopped the run")

    def close(self, results: Sequence[Path] | None) -> None:
        is_online = self._run.settings.mode == "online"
        self._finish()
        if is_online:  # `finish` returns as usual after the server has refused the metrics.
            self._open()
            self._finish()
            if self._had < self._next:
                raise ConnectionError("the server has not taken all of the metrics")

    def _finish(self) -> None:
        self._run.finish()
        wandb.teardown()  # This waits until the run's file on the disk is whole.

    def _open(self) -> None:
        _end_the_helper()  # An earlier try may have left one that is stuck.
        wandb.setup()
        # The client's own hook waits for as long as the server is down. The newest hook runs first.
        atexit.register(_end_the_helper)
        self._gave_up = threading.Event()
        settings = wandb.Settings(
            **ONLY_WHAT_WE_SEND,
            login_timeout=10,
            finish_timeout=trackers.PATIENCE_AT_THE_END_S,
            finish_timeout_raises=True,
            # After a refusal the client sends no more. By default, a stop interrupts the trainer.
            stop_on_fatal_error=True,
            stop_fn=self._gave_up.set,
        )
        self._run = wandb.init(
            id=self._ours.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "simclr-hpc"),
            name=self._ours.name,
            dir=self._ours.folder.path,
            config=self._ours.privacy.settings(self._ours.recipe.learning_settings()),
            allow_val_change=True,
            settings=settings,
        )
        # It turns itself off if it asks a terminal for a key, and gets no answer.
        if self._run.disabled and os.environ.get("WANDB_MODE") != "disabled":
            raise PermissionError("it has no key. Set WANDB_API_KEY, or run `wandb login`")
        self._run.define_metric("*", step_metric="step")
        if self._run.resumed:  # Offline, it does not know of earlier attempts.
            # `step` is 0 until something is logged. No line has this number, so none is displaced.
            self._run.log({}, step=0, commit=False)
        self._had = self._run.step


def _end_the_helper() -> None:
    """End the process through which the client sends. What it still holds is in metrics.jsonl."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "wandb-core":
                child.kill()
    with contextlib.suppress(OSError, SystemExit):
        wandb.teardown()
