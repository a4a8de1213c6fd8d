"""A run before its first attempt, and between submissions: naming, checking and filling its folder.

`attempts.py` takes over once the ranks start.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from hpc import catalog
from hpc.errors import InputError
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import keeping, ownership, postmortem, snapshot
from hpc.storage import checkpoint_files, files
from hpc.storage.runfolder import FORMAT_VERSION, RunFolder, Status

RUNS = Path("runs")


def folder_name(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.=+-]+", "_", str(part))[:100] for part in parts)


def unused_folder(name: str, *, reserve: bool) -> Path:
    """Return a new path under `runs/`. If it is reserved, no other process gets the same."""
    stem = folder_name(name, time.strftime("%Y%m%d-%H%M%S"))
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    for path in ((RUNS / name).absolute() for name in names):
        with contextlib.suppress(FileExistsError):
            if reserve:
                path.mkdir(parents=True)
            if reserve or not path.exists():
                break
    return path


def check_folder(settings: Recipe, folder: RunFolder, *, force: bool) -> None:
    """Refuse a folder that can't be written, that isn't ours, or that holds another training."""
    nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"run.dir is {folder.path}, but {nearest} is not a writable folder.")
    if not _is_a_run(folder):
        if RunFolder.inside(folder.path):
            raise InputError(f"run.dir is {folder.path}, which holds other runs. Name one run.")
        if clash := next(filter(os.path.lexists, folder.own_files()), None):
            raise InputError(
                f"run.dir is {folder.path}, which is not a run folder and has a {clash.name} "
                "of its own. Choose a new folder."
            )
    if not force:
        refuse_changes(folder, settings.learning_settings())
    if folder.saved_steps() and not settings.run.command:
        settings.in_folder(folder.path).check_going_on(
            force=force, has_other_code=snapshot.has_other_user_code(settings, folder)
        )


def _is_a_run(folder: RunFolder) -> bool:
    """Another program may have left a status.json too."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if {"format_version", "state", "attempt"} <= set(
            json.loads(folder.status_file.read_text())
        ):
            return True
    return (folder.logs / "owners").exists()


def refuse_changes(folder: RunFolder, now: dict[str, object]) -> None:
    """Refuse to go on from a checkpoint with other learning settings than it was trained with."""
    if folder.saved_steps() and (changes := _changes(folder, now)):
        raise InputError(
            f"{folder.path} was trained with other settings: {'; '.join(changes)}.\n"
            "Choose a new run.dir, or pass --force to go on with these."
        )


def record_learning(folder: RunFolder, settings: dict[str, object]) -> None:
    files.write_json(folder.learning, {"format_version": FORMAT_VERSION, "settings": settings})


def is_finished(settings: Recipe, folder: RunFolder) -> bool:
    """Return whether the run has nothing left to do. A user's own program is always run again."""
    done = folder.status().state == "completed" and not settings.run.command
    return done and not _changes(folder, settings.learning_settings())


def _changes(folder: RunFolder, now: dict[str, object]) -> list[str]:
    before = files.read_versioned(folder.learning, FORMAT_VERSION).get("settings")
    if not before:
        return []
    # A key that the run's release did not have was at its default.
    before = catalog.load(catalog.RECIPE_CLASS)().learning_settings() | before
    return [
        change.replace(" None", " unset")
        for key, value in now.items()
        if key in before
        for change in _differences(key, before[key], value)
    ]


def _differences(key: str, before: object, now: object) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _differences(f"{key}.{name}", before.get(name), now.get(name))
    elif before != now:
        yield f"{key} was {before} and is now {now}"


def prepare_folder(
    settings: Recipe, folder: RunFolder, *, force: bool, names_its_data: bool = False
) -> None:
    """Write the recipe and the code into a folder that the caller owns, and mark it pending.

    With `force`, data that the user has named again is taken as it is now.
    """
    before = folder.status()
    changes = force or snapshot.has_other_user_code(settings, folder)
    keeping.before_a_new_recipe(folder, changes=changes)
    for first in settings.first_checkpoints():
        keeping.keep_first_weights(first)
    snapshot.take(settings, folder)
    recipe.store(settings, folder)
    folder.cancel_request.unlink(missing_ok=True)
    postmortem.divide_job_log(folder)
    step = max(folder.saved_steps(), default=0)
    outdated = [folder.index("val"), folder.layout("val")]
    if not step or force:
        outdated += [folder.learning, folder.sample]
    if not step or (force and names_its_data):
        outdated += [folder.index("train"), folder.layout("train")]
    if not (step or settings.run.command):  # These are of a model that was never saved.
        outdated += [folder.sides, folder.scores, *folder.kept_scores.glob("step-*.json")]
        outdated += [folder.best_file]
        with contextlib.suppress(FileNotFoundError):
            checkpoint_files.remove(folder.checkpoint(0))
    for file in outdated:
        file.unlink(missing_ok=True)
    folder.write_status(
        Status(
            step=step,
            total_steps=before.total_steps,
            restarts=before.restarts,
            attempt=before.attempt,
            fault_step=step,
            started_at=before.started_at,
            gpu_s=before.gpu_s,
        )
    )


def record_job(folder: RunFolder, job_id: str, cluster: str | None = None) -> None:
    # This comes first: once the job owns the folder, only it may write.
    folder.update_status(job_id=job_id)
    ownership.hand_over(folder, job_id, cluster)


def how_to_go_on(folder: RunFolder) -> str:
    return f"To go on: python -m hpc.submit {shlex.quote(str(folder.path))}"
