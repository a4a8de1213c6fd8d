"""The recipe sections that say where and how a run is started."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from hpc.errors import SettingError
from hpc.nccl_profiles import Profile
from hpc.settings.values import Address, Count, Names, NonNegative, Positive, Verbatim, Whole
from hpc.storage import cache

RECIPE_VERSION = 1
OWN_COMMAND = "hpc"
"""As the first word of `run.command`, it means `python -m hpc` from the snapshot."""

RuntimeName = Literal["apptainer", "singularity", "enroot", "podman"]
"""The modules of `hpc.node.runtimes`, in the order in which `auto` tries them."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    dir: Path | None = None
    """The run folder. Submitting with the same one goes on with that run. Unset: a new folder
    under `runs/`."""

    name: str = "run"
    """Names the Slurm job and the new folder. Unless set, it is the recipe file's name."""

    seed: Annotated[int, Interval(ge=0, le=2**63 - 1)] = 0
    """Decides the first weights, the batches and the views."""

    command: tuple[Verbatim, ...] = ()
    """Your own program and its arguments, to run on every rank in place of the trainer."""

    managed: bool = False
    """Whether `command` sends heartbeats and saves when asked to, so that it can be watched for
    stalls and requeued. See "Your own program" in the page on clusters."""

    code: tuple[Path, ...] = ()
    """Your own files and folders. They are copied into the run folder, and the run uses the copies.
    """

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^/\n]{1,100}", self.name):
            raise SettingError("name", "must be 1 to 100 characters on one line, with no /.")
        if len(self.command) == 1 and " " in self.command[0] and not Path(self.command[0]).exists():
            raise SettingError("command", "must be a list, such as [python, train.py, --fast].")
        if self.dir and ":" in str(self.dir):
            raise SettingError("dir", f"is {self.dir}, but PYTHONPATH can't hold its colon.")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    launcher: Literal["auto", "slurm", "local"] = "auto"
    """`auto` uses Slurm where it is configured, and local processes where it isn't."""

    site: str | None = None
    """A site profile: a file, or a name. Unset: the variable `SIMCLR_HPC_SITE`."""

    partition: Names | None = None
    """One partition, or several for Slurm to choose from."""

    account: str | None = None
    """The account to charge."""

    qos: str | None = None
    """Slurm's quality of service."""

    constraint: str | None = None
    """Node features, as Slurm writes them."""

    nodes: int | str = 1
    """A count, or a range such as `2-8` to start with what is free."""

    gpus_per_node: Whole | None = None
    """One task is started for each. Unset: 1 under Slurm, and every GPU of a local machine."""

    tasks_per_node: Count | None = None
    """Ranks on each node of a run without GPUs. Unset: 1 under Slurm, and 2 locally."""

    cpus_per_task: Count = 4
    """CPUs that Slurm gives each task, for reading and decoding."""

    mem_gb: NonNegative | None = None
    """Memory on each node. 0 asks for all of it. Unset: the site's default."""

    time: str | None = None
    """The time limit as Slurm writes it: `90` (minutes), `12:00:00`, `2-00:00:00`."""

    warn_s: Annotated[int, Interval(ge=1, le=65535)] | None = None
    """How long before the time limit to save and requeue. Unset: 120, or a quarter of a shorter
    limit."""

    max_restarts: Whole = 3
    """How often in a row to restart after a machine fault. A new checkpoint resets the count."""

    max_parallel: Count | None = None
    """How many runs of a sweep may go at once under Slurm. Unset: all."""

    setup: tuple[Verbatim, ...] = ()
    """Shell lines that the batch script runs first, such as `module load apptainer`. One that fails
    ends the job."""

    python: str | None = None
    """The Python to use on the nodes, if it is not the one that submits. It is looked up after the
    `setup` lines have run."""

    sbatch: dict[str, str] = field(default_factory=dict)
    """Any other sbatch options by their long names, such as `{exclusive: true}`."""

    srun: dict[str, str] = field(default_factory=dict)
    """Any other srun options by their long names, such as `{cpu-bind: cores}`."""

    omit: tuple[str, ...] = ()
    """Options that the site refuses, such as `[gpus-per-node, mem]`. They are left out of the job's
    request."""

    def __post_init__(self) -> None:
        counts = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", str(self.nodes))
        if not counts or not 1 <= self.min_nodes <= self.max_nodes:
            raise SettingError(
                "nodes", f"is {self.nodes}, but must be at least 1, or a range such as 2-8."
            )
        if self.gpus_per_node and self.tasks_per_node not in (None, self.gpus_per_node):
            raise SettingError(
                "tasks_per_node",
                f"is {self.tasks_per_node}, but there is one task for each of the "
                f"{self.gpus_per_node} GPUs. Leave it unset.",
            )
        limit_s = self.time_s
        if limit_s and self.warn_s and self.warn_s >= limit_s:
            raise SettingError(
                "warn_s", f"is {self.warn_s}, which leaves nothing of cluster.time ({limit_s} s)."
            )
        texts = {
            name: getattr(self, name) for name in ("partition", "account", "qos", "constraint")
        }
        texts |= {f"sbatch.{option}": text for option, text in self.sbatch.items()}
        texts |= {f"srun.{option}": text for option, text in self.srun.items()}
        for key, text in texts.items():
            if "\n" in (text or ""):
                raise SettingError(key, "must be on one line.")

    @property
    def interpreter(self) -> str:
        return (
            os.path.expanduser(os.path.expandvars(self.python)) if self.python else sys.executable
        )

    @property
    def min_nodes(self) -> int:
        return int(str(self.nodes).split("-")[0])

    @property
    def max_nodes(self) -> int:
        return int(str(self.nodes).split("-")[-1])

    @property
    def time_s(self) -> int | None:
        try:
            return None if self.time is None else slurm_seconds(self.time)
        except ValueError:
            raise SettingError(
                "time",
                f'is "{self.time}", but Slurm takes minutes (90), hours:minutes:seconds '
                "(12:00:00) or days-hours (2-12).",
            ) from None


def slurm_seconds(time: str) -> int | None:
    """Read a time limit as Slurm does, where 12:00 is twelve minutes. None means no limit."""
    if time.lower() in ("infinite", "unlimited"):
        return None
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)
    if not match:
        raise ValueError(time)
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(match[1] or 0) * 86400 + seconds or None


@dataclass(frozen=True, kw_only=True)
class ContainerConfig:
    image: Address | Path | None = None
    """An image file, a sandbox folder or a `docker://` address. Unset: the current Python."""

    runtime: Literal["auto", RuntimeName] = "auto"
    """`auto` takes the first on PATH that suits the image: `.sif` for Apptainer and SingularityCE,
    `.sqsh` for enroot, `.tar` for Podman."""

    binds: tuple[Path, ...] = ()
    """More folders to bind into the container, each as `source[:destination[:ro]]`. The working,
    data, run and code folders are always bound."""

    env: dict[str, Verbatim] = field(default_factory=dict)
    """Variables to set for the program, as written."""

    def __post_init__(self) -> None:
        _check_variable_names(self.env)
        for bind in self.binds:
            if not re.fullmatch(r"[^:]+(:/[^:]*(:r[ow])?)?", str(bind)):
                raise SettingError("binds", f"has {bind}. Write source[:/destination[:ro]].")


@dataclass(frozen=True, kw_only=True)
class NcclConfig:
    profile: Literal["auto", Profile, "none"] = "auto"
    """The network to set NCCL up for. `auto` looks at each node, and `none` sets nothing."""

    env: dict[str, Verbatim] = field(default_factory=dict)
    """Variables for NCCL, gloo or libfabric. They win over the profile and the environment."""

    def __post_init__(self) -> None:
        _check_variable_names(self.env)
        for name, text in self.env.items():
            if name.startswith("NCCL_") and text.lower() in ("true", "yes", "on"):
                raise SettingError(f"env.{name}", f'is "{text}", which NCCL reads as 0. Write 1.')


def _check_variable_names(env: dict[str, Verbatim]) -> None:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SettingError(f"env.{name}", "is not the name of a variable.")


@dataclass(frozen=True, kw_only=True)
class WatchdogConfig:
    startup_s: Positive = 600.0
    """How long the ranks may take to start and connect to each other."""

    stall_s: Positive = 600.0
    """How long every rank may go without progress before the run is ended and restarted."""

    compile_s: Positive = 3600.0
    """How long the ranks may take to compile the model, at each start."""

    storage_s: Positive = 600.0
    """How long a job waits for storage that is full, read-only or away. A save that must succeed
    waits longer if the work that it holds took longer."""


@dataclass(frozen=True)
class Idle:
    """Why a key has no effect: another key, and words for the state that it is in."""

    cause: str
    state: str
    is_meant: bool = False
    """Whether someone who sets both keys at once can be taken to know that the cause wins."""

    is_harmless: bool = False
    """Whether the run gives all that the user could expect of the key."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The recipe sections for launching. A subclass adds those for training, and fills in the
    hooks."""

    format_version: int = RECIPE_VERSION
    """The version of the recipe format. A run folder's config.yaml carries it."""

    run: RunConfig = field(default_factory=RunConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    container: ContainerConfig = field(default_factory=ContainerConfig)
    nccl: NcclConfig = field(default_factory=NcclConfig)
    watchdog: WatchdogConfig = field(default_factory=WatchdogConfig)

    def __post_init__(self) -> None:
        if self.format_version != RECIPE_VERSION:
            raise SettingError(
                "format_version",
                f"is {self.format_version}, but this release reads {RECIPE_VERSION}. Upgrade it.",
            )

    def in_folder(self, path: Path) -> Self:
        try:
            return replace(self, run=replace(self.run, dir=path.absolute()))
        except SettingError as error:
            raise SettingError(f"run.{error.key}", error.complaint) from None

    @property
    def managed(self) -> bool:
        """Whether the program is watched for progress, warned and requeued."""
        return self.run.managed or not self.run.command

    @property
    def runs_own_code(self) -> bool:
        return self.run.command[:1] in ((), (OWN_COMMAND,))

    @property
    def device(self) -> Literal["auto", "cpu", "cuda"]:
        """Hook: the kind of device that the program needs."""
        return "auto"

    def input_paths(self) -> list[Path]:
        """Hook: return the folders that the program reads, which must be bound into a container."""
        return []

    def check_inputs(self, world_size: int) -> None:
        """Hook: raise InputError if the program could not run on this many ranks."""

    def check_before_queue(self) -> None:
        """Hook: like `check_inputs`, for checks that take seconds. Only `submit` runs it."""

    def check_fit(
        self, nodes: int, per_node: int, sizes_gib: Sequence[int] | None, *, show: bool
    ) -> None:
        """Hook: raise InputError if the program can't fit on its GPUs, and `show` what it needs.

        `sizes_gib` has each size of memory that they may have. It is empty if that is unknown, and
        None for a run on CPUs.
        """

    def check_image(self) -> None:
        """Hook: raise InputError if container.image lacks a package that the program needs."""

    def fetch_inputs(self) -> None:
        """Hook: download what the program needs. The login node runs this, before the queue."""

    def node_folders(self) -> dict[str, Path]:
        """Hook: return the folders that the program writes on this node, each under the name of the
        environment variable that passes it on."""
        return {cache.VARIABLE: cache.folder()}

    def idle_keys(self) -> dict[str, Idle]:
        """Hook: return the keys that have no effect in this recipe."""
        return {}

    def first_checkpoints(self) -> list[Path]:
        """Hook: return the files that the program takes its first weights from."""
        return []

    def check_going_on(self, *, force: bool, has_other_code: bool) -> None:
        """Hook: raise InputError if the program could not go on from the run's checkpoint."""

    def learning_settings(self) -> dict[str, Any]:
        """Hook: the settings that can't change in the middle of a run."""
        return {}
