"""The container runtimes, with one module for each. `Runtime` says what a module must have.

To support another runtime, write its module and add its name to `RuntimeName` in the settings.
"""

import csv
import importlib
import io
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast, get_args

from hpc.errors import InputError
from hpc.node.definition import Definition
from hpc.node.gpus import Vendor
from hpc.settings.config import RuntimeName
from hpc.settings.values import Address

NAMES: tuple[str, ...] = get_args(RuntimeName)

PASSED_IN = (
    *("SLURM_", "SLURMD_", "SIMCLR_HPC_", "MASTER_"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_", "CUDA_LAUNCH_BLOCKING", "CUDA_MPS_", "CUBLAS_"),
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_", "MIOPEN_", "RCCL_"),
    *("NCCL_", "GLOO_", "FI_", "OFI_NCCL_", "UCX_", "SLINGSHOT_"),
    *("TORCH_", "PYTORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "DALI_"),
    *("OMP_", "OPENBLAS_", "MKL_", "HF_", "MLFLOW_", "WANDB_", "PYTHONBREAKPOINT"),
)
"""A variable of the host is passed into the container only if its name has one of these prefixes.
"""

_READ_BY_THE_RUNTIME = ("PATH", "HOME", "TMPDIR", "LD_", "XDG_")

Line = list[str]


@dataclass(frozen=True)
class Program:
    command: Line
    env: dict[str, str]
    pid_file: Path | None = None
    """If the program won't be a descendant of `command`, the runtime writes its pid here."""


@dataclass(frozen=True)
class Mount:
    source: Path
    destination: Path
    read_only: bool = False

    def option(self) -> str:
        """--mount takes CSV, so unlike --bind it can carry a comma or a colon in a path."""
        parts = ["type=bind", f"source={self.source}", f"destination={self.destination}"]
        return as_csv(parts + ["readonly"] * self.read_only)


@dataclass(frozen=True, kw_only=True)
class Container:
    """What to run, in the working folder. It shares the host's network, pids and /dev/shm."""

    image: Path
    program: Sequence[str]
    mounts: Sequence[Mount]
    variables: Mapping[str, str]
    """All that the program gets, beside the image's own."""

    gpus: Vendor | None = None
    scratch: Path | None = None
    """A folder on this node that lasts as long as the program. A shell has none."""


class Runtime(Protocol):
    SUFFIX: str
    """How the names of its image files end."""

    def start(self, container: Container, host: Mapping[str, str]) -> Program:
        """Return what starts the container. A SIGTERM to that process must reach the program."""

    def pull(self, address: str, out: Path) -> Iterator[Line]:
        """Yield the commands that save a registry's image as a file."""

    def build(
        self, definition: Definition, out: Path, options: Sequence[str], scratch: Path
    ) -> Iterator[Line]:
        """Yield the commands that build an image file."""


def named(name: str) -> Runtime:
    return cast(Runtime, importlib.import_module(f"{__name__}.{name}"))


def choose(wanted: str, image: Address | Path | None) -> str:
    """Return the name of a runtime that is on PATH. For `auto`, it must also suit the image."""
    suited = list(NAMES)
    if wanted != "auto":
        suited = [wanted]
    elif isinstance(image, Path):
        # Apptainer takes folders and squashfs files too, whatever their names.
        by_suffix = [name for name in NAMES if image.suffix == named(name).SUFFIX]
        suited = list(dict.fromkeys([*by_suffix, "apptainer", "singularity"]))
    if found := next(filter(shutil.which, suited), None):
        return found
    missing = f"neither {' nor '.join(suited)} is" if suited[1:] else f"{suited[0]} is not"
    advice = "Load its module. In a job, that line goes in cluster.setup."
    if other := next(filter(shutil.which, NAMES), None):
        advice += f" Or use {other}, with `hpc image simclr{named(other).SUFFIX}`."
    raise InputError(f"{missing} on PATH on {os.uname().nodename}.\n{advice}")


def as_csv(fields: Sequence[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    return line.getvalue()


def variables_inside(host: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    passed = {name: value for name, value in host.items() if name.startswith(PASSED_IN)}
    # The home folder may be bound, and packages in ~/.local would hide the image's.
    return passed | {"PYTHONNOUSERSITE": "1", **own}


def by_env_options(
    variables: Mapping[str, str], host: Mapping[str, str]
) -> tuple[Line, dict[str, str]]:
    """Return `--env` options, and the environment from which the runtime takes their values.

    A value stays off the command line, where other users could read a token, unless it would change
    how the runtime itself runs.
    """
    spelled = {name for name in variables if name.startswith(_READ_BY_THE_RUNTIME)}
    options = [f"--env={k}={v}" if k in spelled else f"--env={k}" for k, v in variables.items()]
    return options, {**host, **{k: v for k, v in variables.items() if k not in spelled}}
