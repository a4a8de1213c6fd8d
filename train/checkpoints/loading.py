"""Finding a run's newest checkpoint that is whole, and opening it."""

import logging
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hpc.errors import Problem
from hpc.storage import checkpoint_files
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import RunFolder
from train.checkpoints import stored
from train.distributed.world import World

log = logging.getLogger(__name__)

State = dict[str, Any]

_NO_CHECKPOINT = (pickle.UnpicklingError, RuntimeError, ValueError, EOFError)
"""What torch raises for an archive that is intact, but holds something else."""


def read(folder: RunFolder, step: int | None = None, world: World | None = None) -> State:
    """Return that step's checkpoint, or the newest whole one. It is an error if there is none."""
    folder.require_checkpoint(step)
    if world:
        state = load(folder, world, step)
    else:
        state = _newest(folder, folder.saved_steps(), step, _opened_alone)
    assert state is not None
    return state


def read_copy(path: Path) -> State:
    """Return a checkpoint that lies outside any run."""
    if state := _opened_alone(path):
        return state
    raise Problem(f"{path} is damaged, or lacks a part.")


def load(
    folder: RunFolder, world: World, step: int | None = None, *, broadcast: bool = False
) -> State | None:
    """Return such a checkpoint on every rank, if there is any. They share the checking of it.

    With `broadcast`, only rank 0 reads a single file. That suits ranks that each need all of it.
    """

    def by_rank_zero(action: Callable[[], Any]) -> Any:
        found = patiently(action, folder.checkpoints) if world.rank == 0 else None
        world.wait()
        return world.from_rank_zero(found)

    def opened(path: Path) -> State | None:
        found = by_rank_zero(partial(checkpoint_files.files_of, path))
        mine = found[world.rank :: world.size]
        are_intact = all(patiently(partial(checkpoint_files.is_intact, x), x) for x in mine)
        world.wait()
        if not found or world.any(not are_intact)[0]:
            return None
        content = by_rank_zero(path.read_bytes) if broadcast and found == [path] else None
        return patiently(partial(_parsed, path, content), path)

    return _newest(folder, by_rank_zero(folder.saved_steps), step, opened)


def set_aside_later_ones(folder: RunFolder, step: int) -> None:
    """Rename the checkpoints after `step`. They are damaged, and must not count as newer."""
    for path in (folder.checkpoint(later) for later in folder.saved_steps() if later > step):
        if _opened_alone(path):
            raise StorageFailed(f"the storage failed: {path} could not be read a moment ago.")
        checkpoint_files.move(path, path.with_suffix(".damaged"))


def _newest(
    folder: RunFolder, saved: list[int], wanted: int | None, opened: Callable[[Path], State | None]
) -> State | None:
    for step in reversed(saved if wanted is None else [wanted]):
        if state := opened(path := folder.checkpoint(step)):
            return state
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


def _opened_alone(path: Path) -> State | None:
    return _parsed(path) if checkpoint_files.is_whole(path) else None


def _parsed(path: Path, content: bytes | None = None) -> State | None:
    try:
        return stored.read(path, content)
    except _NO_CHECKPOINT:
        return None
