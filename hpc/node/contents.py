"""Asking an image which Python packages it lacks, before a job waits in the queue for it."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpc.errors import Problem
from hpc.node import container, runtimes
from hpc.node.runtimes import Container, podman
from hpc.settings.config import ContainerConfig, Recipe

log = logging.getLogger(__name__)

TIME_LIMIT_S = 20.0
"""An answer takes about a second. A runtime that can't mount the image unpacks it for minutes."""

# It imports none of the packages, which would take seconds.
_QUESTION = """
import importlib.util, json, os, runpy, sys
def find(name):
    try:
        return importlib.util.find_spec(name)
    except ImportError:
        return None
torch = find("torch")
version = runpy.run_path(os.path.dirname(torch.origin) + "/version.py") if torch else {}
print("\\n" + json.dumps([[name for name in sys.argv[1:] if not find(name)], version.get("cuda")]))
"""
_ADDS_TO_THE_IMAGE = re.compile(r"(APPTAINER|SINGULARITY)(ENV_\w*PATH|_BIND|_MOUNT|_OVERLAY)")


@dataclass(frozen=True)
class Contents:
    absent: Sequence[str]
    cuda: str | None
    """The version of CUDA that its torch was built for."""


_answers: dict[str, Contents | None] = {}


def of(recipe: Recipe, modules: Sequence[str]) -> Contents | None:
    """Return None if this machine can't tell. The job then checks for itself, as it starts."""
    config = recipe.container
    if not isinstance(config.image, Path):
        return None
    key = repr((config, container.identity(config), modules))  # A sweep's runs share an answer.
    if key not in _answers:
        try:
            if _ADDS_TO_THE_IMAGE.search("\n".join(recipe.cluster.setup)):
                raise Problem("cluster.setup may add some.")
            _answers[key] = _ask(config, config.image, modules)
        except Problem as problem:
            why = str(problem).partition("\n")[0]
            log.info(f"The job will check the image's packages, since {why}")
            _answers[key] = None
    return _answers[key]


def _ask(config: ContainerConfig, image: Path, modules: Sequence[str]) -> Contents:
    runtime = container.runtime_for(config)
    if runtime is podman and not podman.is_loaded(image, os.environ):
        raise Problem("Podman would first have to copy the whole image to this machine.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        inside = Container(
            image=image,
            program=["python3", "-P", "-c", _QUESTION, *modules],
            mounts=container.mounts(config, [Path.cwd()], {}),
            variables=runtimes.variables_inside({}, config.env),
            scratch=Path(scratch),
        )
        # Whatever a runtime unpacks is then removed, even if the runtime is killed.
        unpacked = dict.fromkeys(("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), scratch)
        output = _output_of(runtime.start(inside, os.environ | unpacked), Path(scratch, "output"))
    if answer := re.search(r"(?m)^\[\[.*\]$", output):
        return Contents(*json.loads(answer[0]))
    last_line = output.strip().rpartition("\n")[2]
    raise Problem(f"it did not run on this machine: {last_line or 'there was no answer.'}")


def _output_of(program: runtimes.Program, file: Path) -> str:
    with file.open("w") as output:
        process = subprocess.Popen(
            program.command, env=program.env, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        )  # fmt: skip
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(TIME_LIMIT_S)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return file.read_text(errors="replace")
