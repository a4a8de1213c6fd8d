"""Arguments that several commands share."""

import argparse
from pathlib import Path

from hpc.errors import InputError
from hpc.settings import schema
from pipelines.config import Location


def add_source(parser: argparse.ArgumentParser, metavar: str) -> None:
    def location(text: str) -> Location:
        found: Location = schema.convert(metavar, text, Location)
        return found

    parser.add_argument("source", metavar=metavar, type=location, help="as data.path takes")
    parser.add_argument(
        "--split", choices=("train", "val"), default="train", help="of a set that has both (train)"
    )


def check_output(out: Path, *suffixes: str) -> None:
    if suffixes and out.suffix.lower() not in suffixes:
        raise InputError(f"--out is {out}, but must end in {' or '.join(suffixes)}.")
    if out.is_dir():
        raise InputError(f"--out is {out}, which is a folder.")
    if not out.absolute().parent.is_dir():
        raise InputError(f"--out is {out}, but {out.parent} is not a folder.")
