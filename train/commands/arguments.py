"""Arguments that several commands share."""

import argparse
from pathlib import Path

from hpc.storage.runfolder import RunFolder


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    parser.add_argument("--step", type=int, help="the checkpoint to use (default: the newest)")


def trained_run(args: argparse.Namespace) -> RunFolder:
    folder = RunFolder.existing(args.run)
    folder.require_checkpoint(args.step)
    return folder


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="recipe keys to override")


def add_rendezvous(parser: argparse.ArgumentParser) -> None:
    where = "where the ranks meet: env:// (the default), tcp://HOST:PORT or file:///PATH"
    parser.add_argument("--rendezvous", default="env://", metavar="URL", help=where)
