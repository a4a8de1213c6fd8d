"""`hpc report`: a page about a run at any point in its life, or one that compares many runs."""

import argparse
import logging
from pathlib import Path

import torch

from hpc.errors import DONE, InputError, Problem
from hpc.state import overview
from hpc.storage.runfolder import RunFolder
from pipelines.formats import patterns
from train import report
from train.checkpoints import loading
from train.commands import arguments, outputs
from train.data import facts
from train.data.sets import Data
from train.distributed.device import Bound
from train.network import Network
from train.report import comparison, page

log = logging.getLogger(__name__)

ON_THE_CPU = ["train.device=cpu", "data.device=cpu", "train.precision=fp32"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    arguments.add_overrides(parser)
    parser.add_argument("--out", type=Path, help="where to write it (default: RUN/report.html)")


def main(args: argparse.Namespace) -> int:
    out = args.out or RunFolder(args.run).report
    if not (args.run / "status.json").exists() and (runs := list(overview.runs_in(args.run))):
        outputs.check(out, page.is_ours)
        comparison.write(out, args.run, runs)
        print(f"Wrote {out}, which compares {len(runs):,} runs.")
        return DONE
    folder = RunFolder.existing(args.run)
    outputs.check(out, page.is_ours)
    step = None if args.step is None else folder.require_checkpoint(args.step)
    trained = folder.as_trained(step)
    settings = facts.load_recipe(str(trained.path), [*args.overrides, *ON_THE_CPU])
    network = data = None
    if folder.saved_steps():
        state = loading.read(folder, step)
        network = Network.restored(settings, Bound(device=torch.device("cpu")), state)
    try:
        for path in (settings.data.path, settings.data.val_path):
            if isinstance(path, Path) and not (path.exists() or patterns.is_pattern(path)):
                raise InputError(f"{path} is not here. If the images have moved, pass data.path.")
        data = Data.open(settings, scoring=folder.scores.exists(), as_begun=not args.overrides)
        data.train.fetch([0])
    except Problem as problem:
        data = None
        log.warning(f"the report has no pictures: {problem}")
    report.write(out, folder, data, network, torch.get_num_threads())
    print(f"Wrote {out}")
    return DONE
