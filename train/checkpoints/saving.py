"""Saving checkpoints in the background. A checkpoint exists whole, or not at all."""

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map

from hpc.errors import Problem
from hpc.storage import checkpoint_files, files, patience
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import SUSPECT, RunFolder
from train.checkpoints import stored
from train.checkpoints.writers import Writers
from train.distributed.parallel import Piece
from train.distributed.world import World
from train.settings.config import CheckpointConfig

log = logging.getLogger(__name__)

RETRY_S = 60
"""After a save has failed, the next is due this soon."""

SHARE_FOR_COPIES = 0.002
"""Copying good steps to the host's memory takes about this share of a run's time."""

KEPT_BY_DEFAULT = 2
LARGEST_HEALTHY_WEIGHT = 1e4

Tried = Callable[[Callable[[], None]], None]
"""It runs an action on the storage, once or until that succeeds."""


class Stateful(Protocol):
    step: int

    def state_dict(self) -> dict[str, Any]: ...


class Diverged(Problem):
    """The loss or the weights are not finite."""


class Saver:
    def __init__(
        self, config: CheckpointConfig, folder: RunFolder, learner: Stateful, world: World,
        steps_per_epoch: int, before_writing: Callable[[], None] = lambda: None,
        part: int | None = None,
    ) -> None:  # fmt: skip
        """`before_writing` puts on disk what must be there first, or refuses the save. `part` is
        the one that this rank writes, if the run is sharded."""
        self._config = config
        self._folder = folder
        self._learner = learner
        self._before_writing = before_writing
        self._part, self._writers = part, Writers(world, is_sharded=part is not None)
        self._writes = self._writers.include_me
        self._keep_every = (config.keep_every_epochs or 0) * steps_per_epoch
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._written_step, self._written_at = learner.step, time.monotonic()
        self._due_at = self._written_at + 60 * config.every_minutes
        self._is_failing = False
        self._good: dict[str, Any] | None = None
        self._next_good_at = 0.0
        if self._writers.am_first:
            patiently(self._clear_up, folder.checkpoints)

    def save_if_due(self) -> None:
        step = self._learner.step
        by_step = any(n and step % n == 0 for n in (self._config.every_steps, self._keep_every))
        is_due, is_writing = self._writers.any(
            by_step or time.monotonic() >= self._due_at,
            bool(self._writing and not self._writing.done()),
        )
        if is_due or not is_writing:
            self.finish_writing()
        if self._writes and is_due:
            self._due_at = time.monotonic() + 60 * self._config.every_minutes
            self._writing = self._writer.submit(self._write, self._copy_of_state())

    def save_now(self, *, even_at_the_start: bool = False) -> None:
        """Return once this step is on disk. Waiting is worth as much time as the work took."""
        self.finish_writing()
        is_first = even_at_the_start and not self._learner.step
        if self._writes and (is_first or self._written_step != self._learner.step):
            limit_s = max(patience.limit_s(), time.monotonic() - self._written_at)
            what = f"step {self._learner.step} could not be saved in {self._folder.checkpoints}"
            tried = partial(patiently, what=what, limit_s=limit_s, urgent=True)
            self._write(self._copy_of_state(), tried)

    def note_good_step(self) -> None:
        """Keep a copy in memory now and then, so that a loss that is not finite costs little."""
        began = time.monotonic()
        if self._writes and self._writers.any(began >= self._next_good_at)[0]:
            state = self._copy_of_state()
            if not any(self._writers.any(not _is_finite(state), _has_exploded(state["model"]))):
                self._good = state
            self._next_good_at = began + (time.monotonic() - began) / SHARE_FOR_COPIES

    def save_last_good_step(self) -> None:
        with contextlib.suppress(Diverged):
            self.finish_writing()
        healthy = partial(_healthy_steps, self._folder)
        if self._good and self._good["step"] > max(self._writers.first(healthy), default=0):
            with contextlib.suppress(OSError, StorageFailed):
                self._write(self._good)

    def finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except OSError as error:
            self._due_at = min(self._due_at, time.monotonic() + RETRY_S)
            if self._writers.am_first and not self._is_failing:
                log.warning(
                    f"a checkpoint could not be saved in {self._folder.checkpoints}: "
                    f"{error.strerror}. The earlier checkpoints are intact. Training goes on."
                )
            self._is_failing = True

    def _clear_up(self) -> None:
        self._folder.checkpoints.mkdir(exist_ok=True)
        for leftover in self._folder.checkpoints.glob(f".*{files.PARTIAL}"):
            checkpoint_files.remove(leftover)

    def _copy_of_state(self) -> dict[str, Any]:
        return dict(tree_map(_on_the_host, self._learner.state_dict()))

    def _write(self, state: dict[str, Any], tried: Tried = lambda action: action()) -> None:
        step, writers = state["step"], self._writers
        if not all(writers.each(partial(_is_finite, state))):
            raise Diverged(f"the weights are not finite at step {step}, so they were not saved.")
        is_suspect = any(writers.each(partial(_has_exploded, state.get("model", {}))))
        with self._prepared(state, tried) as put:
            writers.first(lambda: tried(partial(self._commit, step, put, is_suspect=is_suspect)))
        if self._is_failing:
            log.info(f"Saving works again, at step {step}.")
        self._written_step, self._written_at = step, time.monotonic()
        self._is_failing = False

    @contextlib.contextmanager
    def _prepared(self, state: dict[str, Any], tried: Tried) -> Iterator[Callable[[Path], None]]:
        """Yield a function that makes the checkpoint appear at a path.

        The ranks of a sharded run first write their parts to a hidden folder, which that renames.
        """
        if (number := self._part) is None:
            yield partial(stored.write, state=state)
            return
        path = self._folder.checkpoint(state["step"])
        draft = self._writers.first(partial(checkpoint_files.draft_of, path))

        def write_part() -> None:
            draft.mkdir(exist_ok=True)
            stored.write(checkpoint_files.part(draft, number, self._writers.count), state, number)

        try:
            self._writers.each(lambda: tried(write_part))
            yield partial(checkpoint_files.move, draft)
        except (OSError, Problem):
            if self._writers.am_first:
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def _commit(self, step: int, put: Callable[[Path], None], *, is_suspect: bool) -> None:
        # No checkpoint may be ahead of the metrics after a crash, or steps would be missing there.
        self._before_writing()
        files.sync(self._folder.metrics)
        path = self._folder.checkpoint(step)
        if is_suspect:
            path.with_suffix(SUSPECT).touch()
        else:
            path.with_suffix(SUSPECT).unlink(missing_ok=True)
        put(path)
        with contextlib.suppress(OSError):
            self._prune()

    def _prune(self) -> None:
        healthy = _healthy_steps(self._folder)[-1:]
        for step in self._folder.saved_steps()[: -(self._config.keep or KEPT_BY_DEFAULT)]:
            is_kept = step in healthy or step in self._folder.kept_steps()
            if not (is_kept or (self._keep_every and step % self._keep_every == 0)):
                checkpoint_files.remove(self._folder.checkpoint(step))
                self._folder.checkpoint(step).with_suffix(SUSPECT).unlink(missing_ok=True)


def go_back_to_a_healthy_one(folder: RunFolder) -> str:
    """Set aside the checkpoints that were already diverging. Return what to do next."""
    last = max(_healthy_steps(folder), default=0)
    for path in (folder.checkpoint(step) for step in folder.saved_steps() if step > last):
        checkpoint_files.move(path, path.with_suffix(".diverged"))
        path.with_suffix(SUSPECT).unlink()
    advice = "Unless one is to blame, lower optim.lr, or use a higher train.precision."
    return advice + f" With --force, the run goes on from step {last}." * bool(last)


def _on_the_host(leaf: Any) -> Any:
    if isinstance(leaf, Piece):
        return Piece(_on_the_host(leaf.rows))
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf


def _tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    leaves = (leaf.rows if isinstance(leaf, Piece) else leaf for leaf in tree_leaves(tree))
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def _is_finite(state: dict[str, Any]) -> bool:
    return all(tensor.isfinite().all() for tensor in _tensors_in(state))


def _has_exploded(model: dict[str, Any]) -> bool:
    weights = _tensors_in([x for name, x in model.items() if "running_" not in name])
    sizes = (x.abs().max() for x in weights if x.is_floating_point() and x.numel())
    return any(size > LARGEST_HEALTHY_WEIGHT for size in sizes)


def _healthy_steps(folder: RunFolder) -> list[int]:
    suspect = {path.stem for path in folder.checkpoints.glob(f"*{SUSPECT}")}
    return [step for step in folder.saved_steps() if folder.checkpoint(step).stem not in suspect]
