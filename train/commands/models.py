"""Loading the model that `embed` or `evaluate` is given, here or in a job."""

import argparse
from pathlib import Path
from typing import Any

from hpc.commands import as_job
from hpc.errors import InputError
from hpc.state import overview
from hpc.storage.runfolder import RunFolder, Step
from train.commands import arguments
from train.data.named_models import Model, named
from train.settings.recipe import TrainingRecipe


def add_arguments(parser: argparse.ArgumentParser, more: str = "") -> None:
    kinds = f"a run folder{more}, a released model's name, an exported file or a recipe"
    parser.add_argument("run", metavar="MODEL", help=kinds)
    arguments.add_step(parser)


def in_folder(name: str, overrides: list[str], step: Step = None) -> list[Model]:
    """Return the models of a sweep's runs that have a checkpoint, or else the one that is named."""
    is_one = any((Path(name) / mark).exists() for mark in ("status.json", "simclr-hpc.json"))
    if is_one or not (runs := list(overview.runs_in(Path(name)))):
        return [named(name, overrides, step)]
    ready = [run for run in runs if _has_checkpoint(run, step)]
    for run in (run for run in runs if run not in ready):
        print(f"{run.path} is left out: it has no such checkpoint yet.")
    if not ready:
        raise InputError(f"no run in {name} has a checkpoint.")
    return [named(str(run.path), overrides, step) for run in ready]


def _has_checkpoint(run: RunFolder, step: Step) -> bool:
    try:
        run.require_checkpoint(step)
    except InputError:
        return False
    return True


def network_of(model: Model, settings: TrainingRecipe, ranks: Any) -> tuple[Any, int]:
    """Return the network on every rank, and its step. `settings` has what was measured."""
    from train.checkpoints import loading, weights
    from train.network import Network

    if model.folder:
        state = loading.read(model.folder, model.step, ranks)
        return Network.restored(settings, ranks.bound, state), state["step"]
    network = Network(settings, ranks.bound, ["any", "class"])
    network.model.classifies = False  # Its head has learned nothing.
    if settings.model.first_weights:
        first = weights.read(settings.model, settings.eval.network) if ranks.rank == 0 else {}
        weights.load_into(network.model, ranks.from_rank_zero(first))
    return network, 0


def submit(model: Model, args: argparse.Namespace, shown: list[Path]) -> int:
    """Run the same command as a job. Its logs go with the run's, if there is one."""
    if not model.folder:
        model.settings.fetch_inputs()
        model.settings.check_before_queue()  # It fetches the weights, since nodes may be offline.
    logs = as_job.folder_for(args, model.folder.path if model.folder else None)
    return as_job.submit(model.settings, args, logs, shown, args.overrides)
