"""Checkpoints. Only rank 0 touches the files: it saves in the background, and broadcasts on
loading."""

import contextlib
import io
import logging
import pickle
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hpc.errors import Problem
from hpc.process import heartbeat
from hpc.storage import files, patience
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import SUSPECT, RunFolder
from pipelines.plan import PLAN_VERSION
from train.distributed.world import World
from train.settings.config import CheckpointConfig

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Version 1 has the optimiser's state by position, and version 2 by name."""

RETRY_S = 60
"""After a save has failed, the next is due this soon."""

SHARE_FOR_COPIES = 0.002
"""Copying good steps to the host's memory takes about this share of a run's time."""

KEPT_BY_DEFAULT = 2
LARGEST_HEALTHY_WEIGHT = 1e4


class Stateful(Protocol):
    step: int

    def state_dict(self) -> dict[str, Any]: ...


class Diverged(Problem):
    """The loss or the weights are not finite."""


class Saver:
    def __init__(
        self, config: CheckpointConfig, folder: RunFolder, learner: Stateful, world: World,
        steps_per_epoch: int, before_writing: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """`before_writing` puts on disk what must be there first, or refuses the save."""
        self._config = config
        self._folder = folder
        self._learner = learner
        self._before_writing = before_writing
        self._writes = world.rank == 0
        self._keep_every = (config.keep_every_epochs or 0) * steps_per_epoch
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._written_step, self._written_at = learner.step, time.monotonic()
        self._due_at = self._written_at + 60 * config.every_minutes
        self._is_failing = False
        self._good: dict[str, Any] | None = None
        self._next_good_at = 0.0
        if self._writes:
            patiently(self._clear_up, folder.checkpoints)

    def save_if_due(self) -> None:
        step = self._learner.step
        by_step = any(n and step % n == 0 for n in (self._config.every_steps, self._keep_every))
        is_due = by_step or time.monotonic() >= self._due_at
        if self._writing and (self._writing.done() or is_due):
            self.finish_writing()
        if self._writes and is_due:
            self._due_at = time.monotonic() + 60 * self._config.every_minutes
            self._writing = self._writer.submit(self._write, self._copy_of_state())

    def save_now(self) -> None:
        """Return once this step is on disk. Waiting is worth as much time as the work took."""
        self.finish_writing()
        if self._writes and self._written_step != self._learner.step:
            limit_s = max(patience.limit_s(), time.monotonic() - self._written_at)
            what = f"step {self._learner.step} could not be saved in {self._folder.checkpoints}"
            write = partial(self._write, self._copy_of_state())
            patiently(write, what, limit_s=limit_s, urgent=True)

    def note_good_step(self) -> None:
        """Keep a copy in memory now and then, so that a loss that is not finite costs little."""
        if self._writes and (began := time.monotonic()) >= self._next_good_at:
            state = self._copy_of_state()
            if _is_finite(state) and not _has_exploded(state["model"]):
                self._good = state
            self._next_good_at = began + (time.monotonic() - began) / SHARE_FOR_COPIES

    def save_last_good_step(self) -> None:
        with contextlib.suppress(Diverged):
            self.finish_writing()
        if self._good and self._good["step"] > max(_healthy_steps(self._folder), default=0):
            with contextlib.suppress(OSError, StorageFailed):
                self._write(self._good)

    def finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except OSError as error:
            self._due_at = min(self._due_at, time.monotonic() + RETRY_S)
            if not self._is_failing:
                log.warning(
                    f"a checkpoint could not be saved in {self._folder.checkpoints}: "
                    f"{error.strerror}. The earlier checkpoints are intact. Training goes on."
                )
            self._is_failing = True

    def _clear_up(self) -> None:
        self._folder.checkpoints.mkdir(exist_ok=True)
        for leftover in self._folder.checkpoints.glob(f".*{files.PARTIAL}"):
            leftover.unlink()

    def _copy_of_state(self) -> dict[str, Any]:
        state = self._learner.state_dict()
        copy: dict[str, Any] = tree_map_only(
            torch.Tensor, lambda each: each.detach().to("cpu", copy=True), state
        )
        return copy

    def _write(self, state: dict[str, Any]) -> None:
        if not _is_finite(state):
            raise Diverged(
                f"the weights are not finite at step {state['step']}, so they were not saved."
            )
        # No checkpoint may be ahead of the metrics after a crash, or steps would be missing there.
        self._before_writing()
        files.sync(self._folder.metrics)
        content = io.BytesIO()
        torch.save(
            {"format_version": FORMAT_VERSION, "plan_version": PLAN_VERSION} | state, content
        )
        path = self._folder.checkpoint(state["step"])
        if _has_exploded(state.get("model", {})):
            path.with_suffix(SUSPECT).touch()
        else:
            path.with_suffix(SUSPECT).unlink(missing_ok=True)
        with files.replacing(path) as file:
            _write_in_pieces(file, content.getbuffer())
        if self._is_failing:
            log.info(f"Saving works again, at step {state['step']}.")
        self._written_step, self._written_at = state["step"], time.monotonic()
        self._is_failing = False
        with contextlib.suppress(OSError):
            self._prune()

    def _prune(self) -> None:
        healthy = _healthy_steps(self._folder)[-1:]
        for step in self._folder.saved_steps()[: -(self._config.keep or KEPT_BY_DEFAULT)]:
            is_kept = step in healthy or step in self._folder.kept_steps()
            if not (is_kept or (self._keep_every and step % self._keep_every == 0)):
                self._folder.checkpoint(step).unlink()
                self._folder.checkpoint(step).with_suffix(SUSPECT).unlink(missing_ok=True)


def go_back_to_a_healthy_one(folder: RunFolder) -> str:
    """Set aside the checkpoints that were already diverging. Return what to do next."""
    last = max(_healthy_steps(folder), default=0)
    for path in (folder.checkpoint(step) for step in folder.saved_steps() if step > last):
        path.replace(path.with_suffix(".diverged"))
        path.with_suffix(SUSPECT).unlink()
    advice = "Unless one is to blame, lower optim.lr, or use a higher train.precision."
    return advice + f" With --force, the run goes on from step {last}." * bool(last)


def _is_finite(state: dict[str, Any]) -> bool:
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
    return all(tensor.isfinite().all() for tensor in tensors)


def _has_exploded(model: dict[str, torch.Tensor]) -> bool:
    weights = (x for name, x in model.items() if x.is_floating_point() and "running_" not in name)
    return any(x.numel() and x.abs().max() > LARGEST_HEALTHY_WEIGHT for x in weights)


def _healthy_steps(folder: RunFolder) -> list[int]:
    suspect = {path.stem for path in folder.checkpoints.glob(f"*{SUSPECT}")}
    return [step for step in folder.saved_steps() if folder.checkpoint(step).stem not in suspect]


def _write_in_pieces(file: IO[bytes], content: memoryview, piece: int = 2**24) -> None:
    for start in range(0, len(content), piece):
        file.write(content[start : start + piece])
        if start:  # A slow save is not a stall.
            heartbeat.beat("saving", alone=True)


def load(folder: RunFolder, world: World, step: int | None = None) -> dict[str, Any] | None:
    """Return, on every rank, that step's checkpoint or the newest whole one, if there is any."""
    reading = partial(patiently, partial(_read, folder, step), folder.checkpoints)
    content = world.from_rank_zero(reading() if world.rank == 0 else None)
    return None if content is None else _parse(content)


def read(folder: RunFolder, step: int | None = None) -> dict[str, Any]:
    """Like `load`, but in a single process. It is an error if the run has no checkpoint."""
    folder.require_checkpoint(step)
    return _parse(_read(folder, step) or b"")


def set_aside_later_ones(folder: RunFolder, step: int) -> None:
    """Rename the checkpoints after `step`. They are damaged, and must not count as newer."""
    for path in (folder.checkpoint(later) for later in folder.saved_steps() if later > step):
        if _is_whole(path.read_bytes(), path):
            raise StorageFailed(f"the storage failed: {path} could not be read a moment ago.")
        path.replace(path.with_suffix(".damaged"))


def _read(folder: RunFolder, wanted: int | None) -> bytes | None:
    saved = folder.saved_steps()
    for step in reversed(saved if wanted is None else [wanted]):
        path = folder.checkpoint(step)
        content = path.read_bytes()
        if _is_whole(content, path):
            return content
        if wanted is not None:
            others = [each for each in saved if each != step]
            raise Problem(
                f"{path} is damaged." + f" The run also has steps {others}." * bool(others)
            )
        log.warning(f"{path} is damaged, and is skipped.")
    if saved:
        raise Problem(
            f"all files in {folder.checkpoints} are damaged.\n"
            "Restore one from a backup, or start over in a new run.dir."
        )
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
