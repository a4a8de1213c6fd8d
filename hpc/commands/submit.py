"""`hpc submit`: check a recipe, fill its run folder, and start it under Slurm or right here."""

import argparse
import importlib.util
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpc.errors import DONE, FAILED, InputError, Problem
from hpc.node import container
from hpc.scheduler import batch_script, gpu_types, layout, partitions, slurm
from hpc.scheduler.layout import Layout
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import follow, lifecycle, ownership, snapshot
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from hpc.tasks import local_launcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    settings: Recipe
    folder: RunFolder

    @classmethod
    def at(cls, settings: Recipe, path: Path) -> "Run":
        return cls(settings.in_folder(path), RunFolder(path))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe.add_arguments(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print the recipe, script and plan; write nothing")
    add("--wait", action="store_true", help="follow the run to its end, and exit with its result")
    add("--force", action="store_true", help="go on with changed learning settings or data")
    add("--sweep", action="append", default=[], metavar="key=a,b", help="one run for each value")


def main(args: argparse.Namespace) -> int:
    sweep = recipe.expand_sweep(args.sweep)
    if args.sweep and Path(args.recipe).is_dir():
        raise InputError("--sweep takes a recipe, and not a run folder.")
    recipes = [recipe.load(args.recipe, [*args.overrides, *overrides]) for overrides in sweep]
    recipe.refuse_empty(args.recipe, [*args.overrides, *sweep[0]])
    recipe.check_idle_keys(recipes, args.recipe, [*args.overrides, *sweep[0]])
    if recipes[0].cluster.max_parallel and not args.sweep and not Path(args.recipe).is_dir():
        log.info("cluster.max_parallel has no effect, because there is no --sweep.")
    names = [lifecycle.folder_name(*overrides) for overrides in sweep]
    if len(set(names)) < len(names):
        names = [f"{index}-{name}" for index, name in enumerate(names)]
    if args.dry_run:
        return _dry_run(_placed(recipes, names, reserve=False), force=args.force)
    named = recipe.names_its_data(args.recipe, args.overrides)
    return submit(recipes, names, wait=args.wait, force=args.force, names_its_data=named)


def submit(
    recipes: Sequence[Recipe], names: Sequence[str], *, wait: bool, force: bool = False,
    names_its_data: bool = False,
) -> int:  # fmt: skip
    """Start each recipe in the sub-folder of that name, and return the exit status."""
    on_slurm = slurm.is_wanted(recipes[0].cluster)
    if on_slurm:
        slurm.check_controller()
    _check_program(recipes[0])
    runs = _placed(recipes, names, reserve=False)
    ranks = _check(runs, on_slurm=on_slurm, force=force)
    if on_slurm:
        cluster = runs[0].settings.cluster
        partitions.check(_script(runs, ranks), cluster, ranks)
        if "mem" in cluster.omit and cluster.mem_gb is not None:
            log.warning("cluster.mem_gb has no effect, because cluster.omit has mem.")
        _check_fit(runs, ranks, show=False)

    recipes = [container.with_local_image(settings) for settings in recipes]
    for run in _placed(recipes, names, reserve=False):
        run.settings.check_image()  # It may have been pulled just now.
    for settings in recipes:
        if settings.runs_own_code:
            settings.fetch_inputs()
    runs = _placed(recipes, names, reserve=True)
    for run in [run for run in runs if lifecycle.is_finished(run.settings, run.folder)]:
        print(f"{run.folder.path} is complete already.")
        runs.remove(run)
    for run in runs:
        ownership.claim(run.folder, ownership.Owner.this_process())
    for run in runs:
        lifecycle.prepare_folder(
            run.settings, run.folder, force=force, names_its_data=names_its_data
        )
        print(f"Run folder: {run.folder.path}", flush=True)

    if not runs:
        return DONE
    os.chdir(snapshot.working_folder(runs[0].folder))
    if on_slurm:
        _queue(runs, ranks)
        results = [
            follow.follow(run.folder, relay_all=not run.settings.runs_own_code)
            for run in runs
            if wait
        ]
    else:
        print(f"Starting {_in_words(ranks)} on this machine.", flush=True)
        results = local_launcher.run_each([(run.settings, run.folder) for run in runs], ranks)
    return FAILED if FAILED in results else max(results, default=DONE)


def _placed(recipes: Sequence[Recipe], names: Sequence[str], *, reserve: bool) -> list[Run]:
    first = recipes[0].run
    top = first.dir or lifecycle.unused_folder(first.name, reserve=reserve)
    return [Run.at(settings, top / name) for settings, name in zip(recipes, names, strict=True)]


def _check(runs: Sequence[Run], *, on_slurm: bool, force: bool) -> Layout:
    """Check all that can be checked without asking the cluster, and return the layout."""
    layouts = {layout.of(run.settings, on_slurm=on_slurm) for run in runs}
    if len(layouts) > 1:
        raise InputError("--sweep can't vary the device: the runs share one batch script.")
    (ranks,) = layouts
    for run in runs:
        container.check(run.settings.container)
        if run.settings.container.image and not on_slurm:
            container.runtime_for(run.settings.container)
        run.settings.check_image()
        snapshot.user_files(run.settings)
        if not run.settings.run.command:
            run.settings.check_inputs(ranks.world_size)
        lifecycle.check_folder(run.settings, run.folder, force=force)
    for run in runs:
        if not run.settings.run.command:
            run.settings.check_before_queue()
    return ranks


def _check_fit(runs: Sequence[Run], ranks: Layout, *, show: bool) -> None:
    first = runs[0].settings
    on_gpus = ranks.gpus_per_node and first.device != "cpu"
    sizes = gpu_types.sizes_for(first.cluster) if on_gpus else None
    for run in runs:
        if not run.settings.run.command:
            run.settings.check_fit(ranks.nodes, ranks.tasks_per_node, sizes, show=show)


def _check_program(settings: Recipe) -> None:
    has_this_python = not (settings.container.image or settings.cluster.python)
    if settings.runs_own_code and has_this_python and not importlib.util.find_spec("torch"):
        raise InputError(
            f"the job needs the package torch, which {sys.executable} does not have.\n"
            "Pass container.image=FILE.sif, or install simclr-hpc with its dependencies."
        )
    script = next((word for word in settings.run.command[:2] if word.endswith(".py")), None)
    submitted_before = settings.run.dir and RunFolder(settings.run.dir).code.exists()
    # It may be in the image, or where cluster.setup goes.
    if script and not submitted_before and not Path(script).exists():
        complaint = f"run.command names {script}, which does not exist here."
        if not (settings.container.image or settings.cluster.setup or shutil.which(script)):
            raise InputError(complaint)
        log.warning(complaint)


def _dry_run(runs: Sequence[Run], *, force: bool) -> int:
    """Print the recipes, the batch script and the plan. This works without Slurm too."""
    settings = runs[0].settings
    with_script = settings.cluster.launcher != "local"
    ranks = _check(runs, on_slurm=with_script, force=force)
    script = _script(runs, ranks) if with_script else ""
    for run in runs:
        print(f"# {run.folder.config}\n{recipe.dump(run.settings)}")
    print(script, end="", flush=True)
    _check_fit(runs, ranks, show=True)
    if not slurm.is_wanted(settings.cluster):
        try:
            here = f"it would start {_in_words(layout.of(settings, on_slurm=False))}."
        except InputError as error:
            here = str(error).partition("\n")[0]
        log.info(f"On this machine, without Slurm, {here}")
    return DONE


def _script(runs: Sequence[Run], ranks: Layout) -> str:
    return batch_script.script(runs[0].settings, ranks, [run.folder for run in runs])


def _queue(runs: Sequence[Run], ranks: Layout) -> None:
    script = _script(runs, ranks)
    for run in runs:
        files.write_text(run.folder.script, script, private=recipe.has_secrets(run.settings))
    try:
        job = batch_script.queue(runs[0].folder.script)
    except slurm.SlurmError as error:
        reason = f"Slurm did not take the job: {error}"
        for run in runs:
            run.folder.update_status(state="failed", reason=reason, exit_status=FAILED)
        raise Problem(reason) from None
    for index, run in enumerate(runs):
        lifecycle.record_job(run.folder, f"{job}_{index}" if len(runs) > 1 else job, job.cluster)
    shown = runs[0].folder.path if len(runs) == 1 else runs[0].folder.path.parent
    print(f"Submitted job {job}: {_in_words(ranks, runs[0].settings.cluster.min_nodes)}.")
    print(f"To see how it goes: python -m hpc status {shlex.quote(str(shown))}", flush=True)


def _in_words(ranks: Layout, min_nodes: int = 1) -> str:
    if min_nodes < ranks.nodes:
        return f"{min_nodes} to {ranks.nodes} nodes, each with {_in_words(replace(ranks, nodes=1))}"
    count = f"{ranks.world_size} rank{'s' * (ranks.world_size > 1)}"
    nodes = f" over {ranks.nodes} nodes" if ranks.nodes > 1 else ""
    return f"{count}{nodes} {'with a GPU each' if ranks.gpus_per_node else 'without GPUs'}"
