"""What every command that runs on ranks does at its start, and on a failure."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from hpc import launch, recipe, snapshot
from hpc.errors import FAILED, Problem, error_text
from hpc.runfolder import Attempt, RunFolder
from train.recipe import TrainingRecipe


def load_recipe(name: str, overrides: list[str]) -> TrainingRecipe:
    loaded = recipe.load(name, overrides)
    assert isinstance(loaded, TrainingRecipe)
    if loaded.run.dir and loaded.run.code:  # for model.backbone, ahead of the working folder
        sys.path.insert(-1, str(snapshot.user_root(RunFolder(loaded.run.dir))))
    return loaded


def leave(exit_status: int) -> int:
    """Under a supervisor, skip the seconds that torch takes to unload: a grace period is short."""
    if supervised_attempt():
        sys.stdout.flush()
        os._exit(exit_status)
    return exit_status


def supervised_attempt() -> Attempt | None:
    path = os.environ.get(launch.ATTEMPT_VARIABLE)
    return Attempt(Path(path)) if path else None


@contextlib.contextmanager
def exit_on_failure(
    note: Callable[[str, int], None] = lambda output, status: None,
) -> Iterator[None]:
    """End the process at once. A normal exit would wait for collectives that will never end."""
    try:
        yield
    except Exception as error:
        known = isinstance(error, Problem)
        output = error_text(error) if known else traceback.format_exc()
        status = error.exit_status if isinstance(error, Problem) else FAILED
        try:
            sys.stdout.flush()
            print(output, file=sys.stderr, flush=True)
            note(output, status)
        finally:
            os._exit(status)
