"""Apptainer. It passes signals on to the program, and shares the host's /dev."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hpc.node.definition import Definition
from hpc.node.gpus import Vendor
from hpc.node.runtimes import Container, Line, Mount, Program, as_csv

SUFFIX = ".sif"


def start(container: Container, host: Mapping[str, str], name: str = "apptainer") -> Program:
    line = command(name, container.image, container.program, container.mounts, container.gpus)
    prefixed = {f"{name.upper()}ENV_{k}": value for k, value in container.variables.items()}
    # A value that the user exported with the prefix wins over one that is only passed on.
    exported = {k for k in prefixed if k in host and prefixed[k] == host.get(k.partition("_")[2])}
    return Program(line, {**host, **prefixed, **{k: host[k] for k in exported}})


def command(
    name: str, image: Path, program: Sequence[str], mounts: Iterable[Mount], gpus: Vendor | None
) -> Line:
    # Without --no-eval, a shell would expand each variable's value again. Never add --contain:
    # without a shared /dev/shm, NCCL would use the network within a node.
    line = [name, "exec", "--cleanenv", "--no-eval", "--pwd", str(Path.cwd())]
    line += {"nvidia": ["--nv"], "amd": ["--rocm"], None: []}[gpus]
    for mount in mounts:
        line += ["--mount", mount.option()]
    return [*line, str(image), *program]


def pull(address: str, out: Path, name: str = "apptainer") -> Iterator[Line]:
    # Its cache would keep a second copy of every layer in the home folder.
    yield [name, "pull", "--disable-cache", str(out), address]


def build(
    definition: Definition,
    out: Path,
    options: Sequence[str],
    scratch: Path,
    name: str = "apptainer",
) -> Iterator[Line]:
    line = [name, "build", *["--force"] * out.exists()]
    for argument, value in definition.arguments.items():
        line += ["--build-arg", as_csv([f"{argument}={value}"])]  # It would split at a comma.
    yield [*line, *options, str(out), str(definition.file)]
