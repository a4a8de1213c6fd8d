"""`hpc image`: build the image that `containers/` defines."""

import argparse
import logging
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hpc import catalog
from hpc.errors import DONE, InputError, Problem
from hpc.node import builds, definition, runtimes

log = logging.getLogger(__name__)

TORCH_INDEX = {str(cuda): build.torch_index for cuda, build in builds.BUILDS.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "the image to write: .sif for Apptainer, .sqsh for enroot or .tar for Podman"
    add("out", metavar="OUT.sif", type=Path, help=kinds)
    choices = ("auto", *runtimes.NAMES)
    add("--runtime", choices=choices, default="auto", help="the program that builds it")
    cuda = "12 runs on drivers from 525 and on V100s; 13 needs driver 580 and adds Blackwell"
    add("--cuda", choices=TORCH_INDEX, default="12", help=cuda)
    base = "a Debian-like system with Python 3.11 or later: a docker:// address, or an image"
    add("--base", default="docker://debian:bookworm-slim", help=base)
    index = "an index to take torch from, or \"pip\" for pip's own (default: PyTorch's for --cuda)"
    add("--torch-index", metavar="URL", help=index)
    more = "a package that your own code needs; the image has every extra already"
    add("--pip", action="append", default=[], metavar="PACKAGE", help=more)
    add("--force", action="store_true", help="replace OUT.sif if it exists")
    add("--dry-run", action="store_true", help="only print the build commands")
    add("options", nargs="*", help="after --, more options for the runtime's build")


def main(args: argparse.Namespace) -> int:
    out: Path = args.out.absolute()
    if out.exists() and not args.force:
        raise InputError(f"{out} exists. Pass --force to replace it.")
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"the image can't be written: {out.parent} is not a writable folder.")

    name = runtimes.choose(args.runtime, out)
    arguments = build_arguments(args.base, args.cuda, args.torch_index, args.pip)
    wanted = definition.Definition(catalog.shipped("containers") / "simclr.def", arguments)
    with tempfile.TemporaryDirectory() as scratch:
        for line in runtimes.named(name).build(wanted, out, args.options, Path(scratch)):
            if args.dry_run:
                print(shlex.join(line))
            elif subprocess.run(line).returncode != 0:
                raise Problem(
                    f"the build failed, for the reason above. It needs the internet, and about "
                    f"15 GB in {name}'s temporary folder.\n"
                    "You can also build on another Linux machine and copy the file."
                )
    if not args.dry_run:
        log.info(f"Built {out}. Use it with {shlex.quote(f'container.image={out}')}")
    return DONE


def build_arguments(
    base: str, cuda: str, torch_index: str | None, packages: Sequence[str] = ()
) -> dict[str, str]:
    """Return the values of the definition's %arguments."""
    bootstrap, separator, source = base.partition("://")
    if not separator:
        if not Path(base).exists():
            raise InputError(f"--base {base} is neither a file, a folder nor a docker:// address.")
        bootstrap, source = "localimage", str(Path(base).absolute())
    torch_index = torch_index or TORCH_INDEX[cuda]
    if any(mark in torch_index for mark in "'\n"):
        raise InputError("--torch-index can't hold a quote or a line break. Write ' as %27.")
    if odd := [name for name in packages if not re.fullmatch(r"[^\s']+", name)]:
        raise InputError(f'--pip takes one requirement, with no space or quote, not "{odd[0]}".')
    arguments = {"BOOTSTRAP": bootstrap, "BASE": source, "CUDA": cuda, "TORCH_INDEX": torch_index}
    arguments["PACKAGES"] = " ".join(definition.packages())
    return arguments | ({"EXTRA": " ".join(packages)} if packages else {})
