"""`hpc copy`: copy out a file that travels with the package, to edit it."""

import argparse
from pathlib import Path

from hpc import catalog
from hpc.errors import DONE, InputError, suggest
from hpc.node import definition


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", nargs="?", help="the file; leave it out to list them")
    add("dest", metavar="DEST", nargs="?", type=Path, default=Path(), help="where to put it (here)")


def main(args: argparse.Namespace) -> int:
    slurm = catalog.shipped("slurm")
    kinds = {
        "recipes": catalog.BUNDLED_RECIPES.glob("*.yaml"),
        "batch scripts": slurm.glob("*.sbatch"),
        "site profiles": slurm.glob("sites/*.yaml"),
        "container definitions": catalog.shipped("containers").glob("*.def"),
    }
    if args.name is None:
        for kind, found in kinds.items():
            print(f"{kind}:", *sorted(file.name for file in found), sep="\n  ")
        return DONE

    known = {file.name: file for found in kinds.values() for file in found}
    if args.name not in known:
        hint = suggest(args.name, known) or " `hpc copy` lists those there are."
        raise InputError(f"there is no bundled file {args.name}.{hint}")
    dest = args.dest / args.name if args.dest.is_dir() else args.dest
    if dest.exists():
        raise InputError(f"{dest} exists. Name another destination.")
    dest.write_bytes(definition.with_packages(known[args.name].read_text("utf-8")).encode())
    print(f"Wrote {dest}")
    return DONE
