"""`hpc bench`: time the loader, the model and the whole step, on the recipe's data and ranks."""

import argparse
import contextlib
import json
import os
import sys
from dataclasses import replace
from typing import Any

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.scheduler import layout, slurm
from hpc.settings import recipe
from hpc.storage import files
from hpc.tasks import launch
from train.commands import arguments
from train.data import facts
from train.distributed import process
from train.settings.recipe import TrainingRecipe

RESULT = "bench.json"
KEEPS_UP = 0.9
"""The whole step should reach this share of the model's own rate."""

WORTH_CHANGING = 1.1
"""Another backend must be faster by this factor, since timings vary."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe.add_arguments(parser)
    parser.add_argument("--seconds", type=float, default=5, help="seconds for each measurement (5)")
    parser.add_argument(
        "--as-many", action="store_true", help="on one rank, run the code of several ranks"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--submit", action="store_true", help="do it in a Slurm job, and wait")
    parser.set_defaults(wait=True)
    arguments.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < 3600:
        raise InputError(f"--seconds is {args.seconds}, but must be above 0 and under 3600.")
    settings = facts.load_recipe(args.recipe, args.overrides)
    if "RANK" in os.environ or launch.ATTEMPT_VARIABLE in os.environ:
        return _measure(args, settings)

    if not args.submit:
        if settings.cluster.min_nodes > 1 and slurm.is_wanted(settings.cluster):
            raise InputError(f"cluster.nodes is {settings.cluster.nodes}. Pass --submit.")
        settings = replace(settings, cluster=replace(settings.cluster, launcher="local"))
    settings.check_inputs(
        layout.of(settings, on_slurm=slurm.is_wanted(settings.cluster)).world_size
    )
    folder = as_job.folder_for(args)
    # The job reads the recipe from its own folder.
    args.argv = ["bench", str(folder), f"--seconds={args.seconds}"]
    args.argv += ["--as-many"] * args.as_many
    with contextlib.redirect_stdout(sys.stderr):
        exit_status = as_job.submit(settings, args, folder)
    if exit_status == DONE:
        _show(files.read_json(folder / RESULT), as_json=args.json)
    return exit_status


def _measure(args: argparse.Namespace, settings: TrainingRecipe) -> int:
    from train.data.sets import Data
    from train.distributed import collectives, world
    from train.monitoring import timing

    if args.as_many:
        collectives.act_as_one_of_many()
    with process.exit_on_failure():
        place, bound = world.take_place(settings)
        data = Data.open(settings, scoring=False, device=bound.device)
        same = settings.shared_settings() | data.identity()
        with world.join(settings, place, bound, same=same, rendezvous=args.rendezvous) as ranks:
            data = data.as_on_rank_zero(ranks)
            figures = timing.measure(data.on_this_node(ranks), ranks, args.seconds)
    if place.rank == 0:
        figures["bottleneck"], figures["advice"] = verdict(figures, settings)
        if attempt := process.supervised_attempt():
            files.write_json(attempt.run / RESULT, figures)
        else:
            _show(figures, as_json=args.json)
    return process.exit_quickly(DONE)


def verdict(figures: dict[str, Any], settings: TrainingRecipe) -> tuple[str, list[str]]:
    """Return the bottleneck, and what to change."""
    storage, loader, model, step = (
        figures[f"{part}_images_per_s"] for part in ("storage", "loader", "model", "step")
    )
    on_gpu, train = figures["device"] == "cuda", settings.train
    # On a CPU the two share the cores, so their times add up.
    if loader > model and (step >= KEEPS_UP * model or not on_gpu):
        shared = figures["world_size"] > 1 and train.batch_norm == "global"
        return "model", _true_ones({
            "Try train.compile=true.": not figures["compiled"],
            "Leave train.precision at auto.": on_gpu and train.precision in ("fp32", "fp64"),
            "Raise train.chunk_size, or leave it unset, if memory allows.": train.chunks > 1,
            "train.batch_norm=node or gpu cuts collectives, and changes the results.": shared,
            "Use a GPU.": not on_gpu,
        })  # fmt: skip
    if storage < 1.5 * loader:
        return "storage", _true_ones({
            "Pack the images with `hpc pack`.": not figures["sharded"],
            "Set data.shuffle=blocks.": figures["sharded"] and not figures["blocks"],
            "Set data.stage_dir to a folder on the node.": not settings.data.stage_dir,
        })  # fmt: skip
    rates = figures["backends"]
    fastest = max(rates, key=rates.__getitem__)
    return "loader", _true_ones({
        f"Use data.backend={fastest}.": rates[fastest] > WORTH_CHANGING * loader,
        "Leave data.device at auto.": on_gpu and settings.data.device == "cpu",
        f"Give each rank more CPUs than {figures['threads']}, by cluster.cpus_per_task.": True,
        "Shrink large images with `hpc pack --max-side`.": figures["encoded"],
    })  # fmt: skip


def _true_ones(advice: dict[str, bool]) -> list[str]:
    return [text for text, applies in advice.items() if applies]


def _show(figures: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    titles = {"storage": "reading alone", "loader": "loader alone", "model": "model alone"}
    print(f"\n{figures['world_size']} x {figures['device_name']}, views by {figures['backend']}")
    for part, title in (titles | {"step": "whole step"}).items():
        print(f"  {title:14} {figures[f'{part}_images_per_s']:12,.1f} images/s")
    print(f"  {'collectives':14} {figures['collectives_per_step']:12} a step")
    print("The loader alone, with each backend:")
    for backend, rate in figures["backends"].items():
        print(f"  {backend:14} {rate:12,.1f} images/s")
    print(f"The bottleneck is the {figures['bottleneck']}.", *figures["advice"], sep="\n  ")
