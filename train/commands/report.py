"""`hpc report`: write a run's report.html, at any point in its life."""

import argparse
import logging
from pathlib import Path

import torch

from hpc.errors import DONE, Problem
from hpc.storage.runfolder import RunFolder
from pipelines.commands.arguments import check_output
from train import report
from train.commands import arguments
from train.data import Data
from train.distributed import process
from train.distributed.device import Bound
from train.encoders import checkpoints
from train.encoders.network import Network

log = logging.getLogger(__name__)

ON_THE_CPU = ["train.device=cpu", "data.device=cpu", "train.precision=fp32"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("--out", type=Path, help="where to write it (default: RUN/report.html)")


def main(args: argparse.Namespace) -> int:
    folder = RunFolder.existing(args.run)
    out = args.out or folder.report
    check_output(out)
    settings = process.load_recipe(str(folder.path), ON_THE_CPU)
    network = data = None
    if folder.saved_steps() or args.step is not None:
        state = checkpoints.read(folder, args.step)
        network = Network.restored(settings, Bound(device=torch.device("cpu")), state)
    try:
        data = Data.open(settings, scoring=folder.scores.exists())
        data.train.fetch([0])
    except Problem as problem:
        data = None
        log.warning(f"the report has no pictures: {problem}")
    report.write(out, folder, data, network, torch.get_num_threads())
    print(f"Wrote {out}")
    return DONE
