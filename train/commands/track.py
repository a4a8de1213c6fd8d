"""`hpc track`: send a run's trackers what they lack, from a machine that can reach them."""

import argparse
import tempfile
from pathlib import Path

from hpc.errors import DONE, InputError, Problem
from hpc.process import credentials
from hpc.state import live_status
from hpc.storage import tracking
from hpc.storage.runfolder import RunFolder
from train import trackers
from train.checkpoints import export, trained
from train.commands import arguments
from train.data import facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    arguments.add_overrides(parser)


def main(args: argparse.Namespace) -> int:
    folder = RunFolder.existing(args.run)
    status = live_status.current(folder)
    if not (status.is_final or status.state == "stopped"):
        raise InputError(f"{folder.path} is {status.state}. Wait until its job has ended.")
    recipe = facts.load_recipe(str(folder.path), args.overrides)
    if not (recipe.log.trackers and folder.metrics.exists()):
        raise InputError(f"{folder.path} has no metrics, or log.trackers names no tracker.")
    behind, failed = tracking.behind(folder), {}
    with tempfile.TemporaryDirectory(prefix="simclr-hpc-") as scratch:
        results = None
        if status.state == "completed":
            if "mlflow" in recipe.log.trackers:
                export.write(Path(scratch, "encoder.safetensors"), *trained.load(folder, None))
            results = trackers.results_of(folder, Path(scratch))
        for name in dict.fromkeys(recipe.log.trackers):
            try:
                trackers.feed(tracker := trackers.connect(name, recipe, folder), folder)
                tracker.close(results)
            except Exception as error:  # Each client has its own.
                failed[str(name)] = credentials.cause_of(error)
            else:
                behind.pop(name, None)
                print(f"{name} has all of the run.")
    tracking.note_behind(folder, behind | failed)
    if failed:
        raise Problem("\n".join(f"{name} failed: {cause}." for name, cause in failed.items()))
    return DONE
