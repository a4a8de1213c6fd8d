"""`hpc evaluate`: score a run's checkpoint, alone or on several ranks."""

import argparse
import logging
from pathlib import Path

from hpc import files, logs
from hpc.errors import DONE, InputError
from hpc.runfolder import RunFolder
from train import checkpoints, device, process, scoring, world
from train.config import TrainingRecipe
from train.data import Data
from train.learner import Network
from train.monitor import score_record

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="settings that win")
    parser.add_argument("--step", type=int, help="the checkpoint to score (default: the newest)")
    parser.add_argument("--out", type=Path, help="where to write the scores (default: eval.json)")
    process.add_rendezvous(parser)


def main(args: argparse.Namespace) -> int:
    place = world.find_place()
    logs.to_stderr(timed=True, quiet=place.rank != 0)
    folder = RunFolder.existing(args.run)
    own = process.load_recipe(str(folder.path), [])
    settings = process.load_recipe(str(folder.path), args.overrides)
    if settings.data.validation is None:
        raise InputError("there is nothing to score on. Pass data.val_path=FOLDER.")
    if not folder.saved_steps():
        raise InputError(f"{folder.path} has no checkpoint yet.")
    is_own = args.step is None and _measure(settings) == _measure(own)
    out = args.out or (folder.scores if is_own else None)
    if out and not out.absolute().parent.is_dir():
        raise InputError(f"--out is {out}, but {out.parent} is not a folder.")

    with process.exit_on_failure():
        bound = device.bind(settings, place)
        data = Data.open(settings, scoring=True)
        with world.join(
            settings,
            place,
            bound,
            same=settings.shared_settings() | data.identity(),
            attempt=process.supervised_attempt(),
            rendezvous=args.rendezvous,
        ) as ranks:
            state = checkpoints.load(folder, ranks, args.step)
            assert state is not None
            network = Network(settings, ranks)
            network.load_weights(state["model"])
            scores = scoring.score(network, data, ranks)

    log.info(f"Scores at step {state['step']}: {scoring.in_words(scores)}")
    if out and place.rank == 0:
        files.write_json(out, score_record(state["step"], scores))
    log.info(f"Written to {out}." if out else "These are not the run's own. --out keeps them.")
    return DONE


def _measure(settings: TrainingRecipe) -> object:
    """What makes scores comparable."""
    return settings.data.path, settings.data.validation, settings.views, settings.eval.bank_size
