"""SingularityCE. It takes Apptainer's options, but differs in how an ordinary user builds."""

import getpass
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from hpc.node.definition import Definition
from hpc.node.runtimes import Line, apptainer
from hpc.storage.files import read_or_empty

SUFFIX = ".sif"
SUBUID = Path("/etc/subuid")

start = partial(apptainer.start, name="singularity")
pull = partial(apptainer.pull, name="singularity")


def build(
    definition: Definition, out: Path, options: Sequence[str], scratch: Path
) -> Iterator[Line]:
    # With no option it builds through proot. --fakeroot turns that off, and needs a subuid entry.
    mapped = re.search(
        rf"(?m)^({re.escape(getpass.getuser())}|{os.getuid()}):", read_or_empty(SUBUID)
    )
    if os.geteuid() != 0 and mapped and not shutil.which("proot"):
        options = ["--fakeroot", *options]
    return apptainer.build(definition, out, options, scratch, "singularity")
