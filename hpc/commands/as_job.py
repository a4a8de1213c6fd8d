"""--submit: running another of our commands as a job, on a recipe's ranks and in its image."""

import argparse
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from hpc.commands.submit import submit as submit_runs
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import lifecycle
from hpc.tasks import launch

_FLAGS = ("--submit", "--wait")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--submit", action="store_true", help="do it in a job")
    parser.add_argument("--wait", action="store_true", help="with --submit, follow it to its end")


def folder_for(args: argparse.Namespace, run: Path | None = None) -> Path:
    """Return where the job keeps its logs: with those of the run that it reads, if there is one."""
    if run is None:
        return lifecycle.unused_folder(args.argv[0], reserve=False)
    return run / "logs" / lifecycle.folder_name(args.argv[0], time.time_ns() // 10**6)


def submit(
    settings: Recipe,
    args: argparse.Namespace,
    folder: Path,
    shown: Iterable[Path] = (),
    overrides: Sequence[str] = (),
) -> int:
    """Run the same command line as a job, without --submit.

    `shown` are more folders to bind. `overrides` are the words of the line that made `settings`,
    and the job gets their resolved values.
    """
    words = [word for word in args.argv if word not in (*_FLAGS, *overrides)]
    words += recipe.resolved_overrides(settings, overrides)
    if profile := recipe.site_file(settings.cluster.site or ""):  # The job may read it again.
        shown = [*shown, profile.absolute().parent]
    job = launch.side_job(settings, *words, shown=shown)
    job = replace(job, run=replace(job.run, name=words[0], dir=folder))
    return submit_runs([job], [""], wait=args.wait)
