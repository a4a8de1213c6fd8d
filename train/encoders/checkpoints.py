"""Checkpoints. Only rank 0 touches the files: it saves in the background, and broadcasts on
loading."""

import io
import logging
import pickle
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hpc.errors import Problem
from hpc.process import heartbeat
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.plan import PLAN_VERSION
from train.config import CheckpointConfig
from train.distributed.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Version 1 has the optimiser's state by position, and version 2 by name."""


class Stateful(Protocol):
    step: int

    def state_dict(self) -> dict[str, Any]: ...


class Saver:
    def __init__(
        self, config: CheckpointConfig, folder: RunFolder, learner: Stateful, world: World,
        steps_per_epoch: int,
    ) -> None:  # fmt: skip
        self._config = config
        self._folder = folder
        self._learner = learner
        self._writes = world.rank == 0
        self._keep_every = (config.keep_every_epochs or 0) * steps_per_epoch
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._begun_step = self._written_step = learner.step
        self._begun_at = time.monotonic()
        if self._writes:
            folder.checkpoints.mkdir(exist_ok=True)
            for leftover in folder.checkpoints.glob(f".*{files.PARTIAL}"):
                leftover.unlink()

    def save_if_due(self) -> None:
        step = self._learner.step
        by_clock = time.monotonic() - self._begun_at >= 60 * self._config.every_minutes
        by_step = any(n and step % n == 0 for n in (self._config.every_steps, self._keep_every))
        if self._writing and (self._writing.done() or by_step or by_clock):
            self._collect()
        if self._writes and (by_step or by_clock):
            self._begin()

    def save_now(self) -> None:
        """Return once this step is on disk."""
        self._collect()
        if self._writes and self._written_step != self._learner.step:
            self._begin()
            self._collect(must_succeed=True)

    def _begin(self) -> None:
        state = self._learner.state_dict()
        state = tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), state)
        self._begun_step, self._begun_at = self._learner.step, time.monotonic()
        self._writing = self._writer.submit(self._write, state)

    def _collect(self, *, must_succeed: bool = False) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
                self._written_step = self._begun_step
        except OSError as error:
            text = (
                f"step {self._begun_step} could not be saved in {self._folder.checkpoints}: "
                f"{error.strerror}. The earlier checkpoints are intact."
            )
            if must_succeed:
                raise Problem(text) from None
            log.warning(f"{text} Training goes on.")

    def _write(self, state: dict[str, Any]) -> None:
        tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise Problem(
                f"the weights are not finite at step {state['step']}, so they were not saved.\n"
                "Lower optim.lr, or use a higher train.precision."
            )
        content = io.BytesIO()
        torch.save(
            {"format_version": FORMAT_VERSION, "plan_version": PLAN_VERSION} | state, content
        )
        # No checkpoint may be ahead of the metrics after a crash, or steps would be missing there.
        files.sync(self._folder.metrics)
        with files.replacing(self._folder.checkpoint(state["step"])) as file:
            _write_in_pieces(file, content.getbuffer())

        for step in self._folder.saved_steps()[: -self._config.keep]:
            if not (self._keep_every and step % self._keep_every == 0):
                self._folder.checkpoint(step).unlink()


def _write_in_pieces(file: IO[bytes], content: memoryview, piece: int = 2**24) -> None:
    for start in range(0, len(content), piece):
        file.write(content[start : start + piece])
        if start:  # A slow save is not a stall.
            heartbeat.beat("saving", alone=True)


def load(folder: RunFolder, world: World, step: int | None = None) -> dict[str, Any] | None:
    """Return, on every rank, that step's checkpoint or the newest whole one, if there is any."""
    content = world.from_rank_zero(_read(folder, step) if world.rank == 0 else None)
    return None if content is None else _parse(content)


def read(folder: RunFolder, step: int | None = None) -> dict[str, Any]:
    """Like `load`, but in a single process. It is an error if the run has no checkpoint."""
    folder.require_checkpoint(step)
    return _parse(_read(folder, step) or b"")


def set_aside_later_ones(folder: RunFolder, step: int) -> None:
    """Rename the checkpoints after `step`. They are damaged, and must not count as newer."""
    for later in folder.saved_steps():
        if later > step:
            folder.checkpoint(later).replace(folder.checkpoint(later).with_suffix(".damaged"))


def _read(folder: RunFolder, wanted: int | None) -> bytes | None:
    saved = folder.saved_steps()
    for step in reversed(saved if wanted is None else [wanted]):
        path = folder.checkpoint(step)
        content = path.read_bytes()
        if _is_whole(content, path):
            return content
        log.warning(f"{path} is damaged, and is skipped.")
    if saved:
        raise Problem(f"all files in {folder.checkpoints} are damaged. Remove them to start over.")
    return None


def _is_whole(content: bytes, path: Path) -> bool:
    try:
        # torch.load does not check the archive's checksums.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            return False
        state = _parse(content)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError):
        return False
    files.check_version(path, state.get("format_version"), FORMAT_VERSION)
    files.check_version(path, state.get("plan_version"), PLAN_VERSION)
    return True


def _parse(content: bytes) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
