"""What a run keeps for good, whatever it is submitted with later."""

import contextlib
import re
import shutil
from pathlib import Path

from hpc import catalog
from hpc.settings import recipe, schema
from hpc.storage import files
from hpc.storage.runfolder import RunFolder


def steps_kept_for_good(folder: RunFolder) -> set[int]:
    """Return the marked steps, and those that the stored recipe keeps, which may lack the mark."""
    saved, settings = folder.saved_steps(), schema.flatten(recipe.load(str(folder.path)))
    if not (epochs := settings["checkpoint.keep_every_epochs"]):
        return folder.kept_steps()
    learned = files.read_json(folder.learning) or {}
    images = re.match(r"\d+", learned.get("settings", {}).get("data.path's list of images", ""))
    every = epochs * (int(images[0]) // settings["train.batch_size"]) if images else 1
    return folder.kept_steps() | {step for step in saved if step % every == 0}


def before_a_new_recipe(folder: RunFolder, *, changes: bool) -> None:
    """Mark the checkpoints that the stored recipe keeps. If the new one `changes` the run, by
    --force or by other code of the user's own, keep the stored one too.
    """
    if not (saved := folder.saved_steps()) or recipe.load(str(folder.path)).run.command:
        return
    for step in steps_kept_for_good(folder) | ({saved[-1]} if changes else set()):
        folder.keep_for_good(step)
    # If it exists, the last change has not led to a checkpoint.
    if changes and not (earlier := folder.before_force(saved[-1])).path.exists():
        _copy_records(folder, earlier)


def keep_first_weights(file: Path) -> None:
    """If a run starts from a checkpoint of another, have that one keep it."""
    if found := RunFolder.holding(file):
        with contextlib.suppress(PermissionError):  # It is a colleague's run.
            found[0].keep_for_good(found[1])


def _copy_records(folder: RunFolder, earlier: RunFolder) -> None:
    """The copy is read like a run folder, so it has all that builds and feeds the model."""
    fresh = RunFolder(earlier.path.with_name(f".{earlier.path.name}{files.PARTIAL}"))
    shutil.rmtree(fresh.path, ignore_errors=True)
    fresh.path.mkdir(parents=True)
    recipe.store(recipe.load(str(folder.path)), fresh)
    if folder.learning.exists():
        shutil.copy(folder.learning, fresh.path)
    if folder.measured.parent.exists():
        shutil.copytree(folder.measured.parent, fresh.measured.parent)
    if folder.code.exists():
        ours = {str(folder.code): catalog.PACKAGES}
        shutil.copytree(folder.code, fresh.code, ignore=lambda inside, _: ours.get(inside, ()))
    fresh.path.rename(earlier.path)
