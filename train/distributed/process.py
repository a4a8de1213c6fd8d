"""Starting and ending a rank's process: loading the recipe, and exiting without a hang."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from hpc.errors import FAILED, Problem, error_text
from hpc.settings import recipe
from hpc.storage.runfolder import Attempt
from hpc.tasks import launch
from train import measurements
from train.recipe import TrainingRecipe


def load_recipe(name: str, overrides: list[str]) -> TrainingRecipe:
    loaded = recipe.load(name, overrides)
    assert isinstance(loaded, TrainingRecipe)
    return measurements.with_kept(loaded)


def exit_quickly(exit_status: int) -> int:
    """Under a supervisor, exit at once. Unloading torch takes seconds of a short grace period."""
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
    """Print any exception and exit at once. A normal exit would wait for pending collectives."""
    try:
        yield
    except Exception as error:
        output, status = traceback.format_exc(), FAILED
        if isinstance(error, Problem):
            output, status = error_text(error), error.exit_status
        try:
            sys.stdout.flush()
            print(output, file=sys.stderr, flush=True)
            note(output, status)
        finally:
            os._exit(status)
