"""Arguments that several commands share."""

import argparse
from pathlib import Path

from hpc.storage.runfolder import Step


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder")
    add_step(parser)


def add_step(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> Step:
        return "best" if text == "best" else int(text)

    which = "a run's checkpoint: a number, or best (default: the newest)"
    parser.add_argument("--step", type=step, help=which)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="recipe keys to override")


def add_rendezvous(parser: argparse.ArgumentParser) -> None:
    where = "where the ranks meet: env:// (the default), tcp://HOST:PORT or file:///PATH"
    parser.add_argument("--rendezvous", default="env://", metavar="URL", help=where)
