"""`hpc evaluate`: score a run's checkpoint, alone or on several ranks."""

import argparse
import logging
import sys
from pathlib import Path

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.settings import yaml_reader
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.commands.arguments import check_output
from pipelines.config import asked_of
from train.commands import arguments
from train.distributed import process
from train.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    arguments.add_overrides(parser)
    parser.add_argument("--out", type=Path, help="the scores' file (eval.json, for the run's data)")
    parser.add_argument("--predictions", type=Path, metavar="FILE.npz", help="save all predictions")
    as_job.add_arguments(parser)
    arguments.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    folder = arguments.trained_run(args)
    own = process.load_recipe(str(folder.path), [])
    settings = process.load_recipe(str(folder.path), args.overrides)
    if settings.data.validation is None:
        raise InputError(
            "there is nothing to score on. Pass data.val_path=FOLDER.\n"
            "If the run's images have no labels, also pass data.path, with labelled ones."
        )
    outputs = [out for out in (args.out, args.predictions) if out]
    for out in outputs:
        check_output(out)
    if args.submit:
        settings.check_labels(scoring=True)
        shown = [folder.path, *(out.absolute().parent for out in outputs)]
        logs = as_job.folder_for(args, folder.path)
        return as_job.submit(settings, args, logs, shown, args.overrides)

    bounded = "eval.bank_size" in yaml_reader.from_overrides(args.overrides, TrainingRecipe)
    is_own = args.step is None and not bounded and _measure(settings) == _measure(own)
    has_none = own.data.validation is None and not folder.scores.exists()
    out = args.out or (folder.scores if is_own or has_none else None)
    bank_size = settings.eval.bank_size if bounded else sys.maxsize
    return _evaluate(args, settings, folder, bank_size, out)


def _evaluate(
    args: argparse.Namespace, settings: TrainingRecipe, folder: RunFolder, bank_size: int,
    out: Path | None,
) -> int:  # fmt: skip
    import numpy as np

    from pipelines.reading.images import warn_of
    from train.data import Data
    from train.distributed import world
    from train.encoders import checkpoints
    from train.encoders.network import Network
    from train.evaluation import scoring
    from train.monitoring import data_notes

    with process.exit_on_failure():
        place, bound = world.take_place(settings)
        data = Data.open(settings, scoring=True, device=bound.device)
        same = settings.shared_settings() | data.identity()
        with world.join(settings, place, bound, same=same, rendezvous=args.rendezvous) as ranks:
            state = checkpoints.load(folder, ranks, args.step)
            assert state is not None
            data = data.as_on_rank_zero(ranks)
            network = Network.restored(data.recipe, bound, state)
            scores = scoring.score(network, data.on_this_node(ranks), ranks, bank_size)
    if place.rank != 0:
        return DONE

    assert data.val is not None
    data_notes.tell_of("data.val_path", data.val, data.recipe.views)
    warn_of(scores.bad["train"] | scores.bad["val"])
    log.info(f"Scores at step {state['step']}: {scoring.in_words(scores.summary)}")
    log.info(scoring.table(scores.summary))
    if out:
        files.write_json(out, scores.record(state["step"]))
    if args.predictions:
        with files.replacing(args.predictions) as file:
            np.savez(file, allow_pickle=False, **scores.predictions)
    log.info(f"Written to {out}." if out else "Not saved, to leave eval.json as it is. Pass --out.")
    return DONE


def _measure(settings: TrainingRecipe) -> object:
    """Return the settings that must be equal for two sets of scores to be comparable."""
    data = settings.data
    return (
        data.path,
        data.validation,
        data.choices,
        asked_of(data, settings.views),
        settings.views,
        settings.train.label_fraction,
    )
