"""`hpc clean`: free the space that finished runs no longer need."""

import argparse
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from hpc.errors import DONE, InputError
from hpc.settings import recipe, schema
from hpc.state import keeping, live_status, overview
from hpc.storage import files
from hpc.storage.checkpoint_files import is_whole
from hpc.storage.runfolder import SUSPECT, RunFolder

_PARTIAL = re.compile(rf"\..+\.[0-9a-f]{{8}}{re.escape(files.PARTIAL)}")
_SET_ASIDE = re.compile(r"step-\d+\.(damaged|diverged)")
_STAGED = re.compile(r"simclr-hpc-[0-9a-f]{24}-[0-9a-f]{8}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a folder of them")
    parser.add_argument("--yes", action="store_true", help="remove it, and not only show it")


def main(args: argparse.Namespace) -> int:
    is_one = (args.run / "status.json").exists()
    folders = [RunFolder.existing(args.run)] if is_one else list(overview.runs_in(args.run))
    if not folders:
        raise InputError(f"{args.run} is not a run folder, and holds none.")
    # Runs share staged copies and start from each other's checkpoints, so the neighbours count.
    around = list(overview.runs_in(folders[0].path.parent, 1)) if is_one else folders
    live = {each for each in {*around, *folders} if _is_live(each)}
    taken, total = {path for each in live for path in _staged(each)}, 0
    starts = (overview.settings_of(each).get("model.weights") for each in {*around, *folders})
    taken |= {Path(start) for start in starts if start}
    for folder in folders:
        name = os.path.relpath(folder.path)
        if folder in live:
            print(f"{name} is still going, and is left alone.")
            continue
        spare = [path for path in _spare(folder) if path not in taken and not path.is_symlink()]
        taken.update(spare)
        for path in spare:
            total += (size := _size(path))
            print(f"{overview.in_units(size):>8}  {os.path.relpath(path)}")
        if args.yes and not _is_live(folder):
            for path in spare:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if elsewhere := [path for path in _staged(folder) if not (path in taken or path.exists())]:
            print(f"{name} staged its images at {elsewhere[0]}. If that is on a node, clean there.")
    freed = overview.in_units(total)
    print(f"Freed {freed}." if args.yes else f"This would free {freed}. Pass --yes to remove it.")
    return DONE


def _is_live(folder: RunFolder) -> bool:
    """A job that reads the run, such as an evaluation, counts too. So does any doubt."""
    try:
        jobs = [folder, *RunFolder.inside(folder.logs)]
        return any(not job.status().is_final and live_status.read(job)[1] for job in jobs)
    except (OSError, InputError):
        return True


def _spare(folder: RunFolder) -> Iterator[Path]:
    if not recipe.load(str(folder.path)).run.command:  # A user's own program keeps its own there.
        yield from _spare_checkpoints(folder)
    for inside in (folder.path, folder.checkpoints, folder.path / "data", folder.kept_scores):
        yield from (path for path in sorted(inside.glob(".*")) if _PARTIAL.fullmatch(path.name))
    yield from folder.path.glob(f".code{files.PARTIAL}")
    yield from (path for path in _staged(folder) if _is_own(path))


def _spare_checkpoints(folder: RunFolder) -> Iterator[Path]:
    steps = folder.saved_steps()
    whole = (step for step in reversed(steps) if is_whole(folder.checkpoint(step)))
    if (newest := next(whole, None)) is None:
        return
    healthy = (
        step
        for step in itertools.chain([newest], whole)
        if not folder.checkpoint(step).with_suffix(SUSPECT).exists()
    )
    asked = schema.flatten(recipe.load(str(folder.path)))["checkpoint.keep"] or 1
    kept = {next(healthy, newest), *steps[-asked:], *keeping.steps_kept_for_good(folder)}
    yield from (folder.checkpoint(step) for step in steps if step < newest and step not in kept)
    yield from (path for path in folder.checkpoints.iterdir() if _SET_ASIDE.fullmatch(path.name))


def _staged(folder: RunFolder) -> list[Path]:
    lists = (files.read_json(file) for file in sorted(folder.logs.glob("attempt-*/staged.json")))
    paths = dict.fromkeys(Path(name) for names in lists for name in names)
    return [path for path in paths if _STAGED.fullmatch(path.name)]


def _is_own(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_uid == os.getuid()  # noqa: PTH113


def _size(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if not each.is_dir())
