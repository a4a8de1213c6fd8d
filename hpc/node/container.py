"""Starting a program inside the image, with the right folders and a clean environment."""

import csv
import hashlib
import io
import logging
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from hpc.errors import InputError, Problem
from hpc.settings.config import ContainerConfig, Recipe
from hpc.settings.schema import Address
from hpc.storage import files

log = logging.getLogger(__name__)

PASSED_IN = (
    *("SLURM_", "SLURMD_", "SIMCLR_HPC_", "MASTER_"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_", "CUDA_LAUNCH_BLOCKING", "CUDA_MPS_", "CUBLAS_"),
    *("NCCL_", "GLOO_", "FI_", "OFI_NCCL_", "UCX_", "TORCH_", "PYTORCH_", "DALI_", "OMP_"),
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "OPENBLAS_", "MKL_"),
    *("HF_", "MLFLOW_", "WANDB_", "PYTHONBREAKPOINT"),
)
"""A variable of the host is passed into the container only if its name has one of these prefixes.
"""

SITE_FILES = ("/etc/nccl.conf", "/opt/microsoft")
"""These are bound into the container if they exist. Add nothing under /dev: it is shared already,
and a bind is mounted nodev, which would lock NCCL out of /dev/infiniband."""

_LINK_SEARCH_FOLDERS = 20
_LINK_SEARCH_ENTRIES = 2000


@dataclass(frozen=True)
class Mount:
    source: Path
    destination: Path
    read_only: bool = False

    def option(self) -> str:
        """--mount takes CSV, so unlike --bind it can carry a comma or a colon in a path."""
        parts = ["type=bind", f"source={self.source}", f"destination={self.destination}"]
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(parts + ["readonly"] * self.read_only)
        return line.getvalue()


def find_runtime() -> str:
    runtime = shutil.which("apptainer") or shutil.which("singularity")
    if runtime is None:
        raise InputError(
            f"neither apptainer nor singularity is on PATH on {os.uname().nodename}.\n"
            "Load its module. In a job, that line goes in cluster.setup."
        )
    return runtime


def check(config: ContainerConfig) -> None:
    if isinstance(config.image, Path) and not config.image.exists():
        raise InputError(
            f"container.image is {config.image}, which does not exist.\n"
            "Build it with: python -m hpc image OUT.sif"
        )
    if isinstance(config.image, Path) and config.image.suffix == ".def":
        raise InputError(f"container.image is {config.image}, a definition. Build it first.")
    if isinstance(config.image, Path) and config.image.is_file():
        with config.image.open("rb") as file:
            if (start := file.read(4096)) and b"\0" not in start:
                raise InputError(f"container.image is {config.image}, which is text, not an image.")
    for mount in user_mounts(config) if config.image else ():
        if not mount.source.exists():
            raise InputError(f"container.binds has {mount.source}, which does not exist.")


def identity(config: ContainerConfig) -> dict[str, Any] | None:
    """Return a record that identifies this build of the image, without reading all of it."""
    if not isinstance(config.image, Path):
        return None
    image = config.image.resolve()
    record = {"path": str(image), "modified": image.stat().st_mtime}
    if image.is_file():
        with image.open("rb") as file:  # A SIF's header holds an id that is new in each build.
            header = hashlib.sha256(file.read(2**16)).hexdigest()
        record |= {"bytes": image.stat().st_size, "header_sha256": header}
    return record


def with_local_image(recipe: Recipe) -> Recipe:
    """Pull a docker:// image once, and return the recipe with the file in its place."""
    address = recipe.container.image
    if not isinstance(address, Address):
        return recipe
    cache = Path(os.environ.get("APPTAINER_CACHEDIR") or Path.home() / ".apptainer") / "simclr-hpc"
    image = cache.absolute() / f"{hashlib.sha256(address.encode()).hexdigest()[:16]}.sif"
    if image.exists():
        log.info(f"Using the copy of {address} in {image}. Remove it to pull again.")
    else:
        log.info(f"Pulling {address} to {image}.")
        cache.mkdir(parents=True, exist_ok=True)
        partial = image.with_name(f".{image.name}.{os.getpid()}{files.PARTIAL}")
        try:
            if subprocess.run([find_runtime(), "pull", str(partial), address]).returncode != 0:
                raise Problem(f"{address} could not be pulled. See the error above.")
            partial.replace(image)
        finally:
            partial.unlink(missing_ok=True)
    return replace(recipe, container=replace(recipe.container, image=image))


def user_mounts(config: ContainerConfig) -> Iterator[Mount]:
    for bind in config.binds:
        source, destination, mode = [*str(bind).split(":"), "", ""][:3]
        yield Mount(Path(source).resolve(), Path(destination or source), mode == "ro")


def mounts(config: ContainerConfig, paths: Iterable[Path], env: Mapping[str, str]) -> list[Mount]:
    """Return the mounts that make each path, and its real path, visible in the container."""
    site: list[str | Path] = [*SITE_FILES, Path.home() / ".nccl.conf"]
    site += [env[name] for name in ("NCCL_CONF_FILE", "NCCL_TOPO_FILE") if env.get(name)]
    wanted = {
        _tidy(name)
        for path in (*paths, *map(Path, site))
        if path.exists()
        for name in (path.absolute(), path.resolve())
    } - {Path("/")}
    # A path inside a bound folder needs no mount of its own.
    chosen = [
        Mount(path.resolve(), path)
        for path in sorted(wanted)
        if not any(parent in wanted for parent in path.parents)
    ]
    own = list(user_mounts(config))
    taken = {mount.destination for mount in own}
    chosen = [mount for mount in chosen if mount.destination not in taken]
    return sorted(chosen + own, key=lambda mount: len(mount.destination.parts))


def link_targets(folder: Path) -> set[Path]:
    """Return the folders that symlinks under `folder` lead to, as far as a quick look finds."""
    targets: set[Path] = set()
    queue = deque([folder] if folder.is_dir() else [])
    for _ in range(_LINK_SEARCH_FOLDERS):
        if not queue:
            break
        here = queue.popleft()
        with os.scandir(here) as scan:
            entries = [Path(entry) for entry in islice(scan, _LINK_SEARCH_ENTRIES)]
        for entry in entries:
            if entry.is_symlink() and entry.exists():
                for target in (here.resolve() / entry.readlink(), entry.resolve()):
                    targets.add(_tidy(target if target.is_dir() else target.parent))
            if entry.is_dir():
                queue.append(entry)
    # A data set made of links may point into more class folders than the search has seen, so where
    # several targets share a parent, that parent is returned.
    parents = [target.parent for target in targets]
    return {t.parent if parents.count(t.parent) > 1 and len(t.parts) > 3 else t for t in targets}


def _tidy(path: Path) -> Path:
    return Path(os.path.normpath(path))


def command(
    runtime: str, image: Path, program: Sequence[str], shown: Iterable[Mount], *, gpu: bool
) -> list[str]:
    # Without --no-eval, a shell would expand each variable's value again. Never add --contain:
    # without a shared /dev/shm, NCCL would use the network within a node.
    line = [runtime, "exec", "--cleanenv", "--no-eval", "--pwd", str(Path.cwd())]
    if gpu:
        line.append("--nv")
    for mount in shown:
        line += ["--mount", mount.option()]
    return [*line, str(image), *program]


def environment(runtime: str, host: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Return the runtime's own environment. It sets the prefixed variables in the container."""
    prefix = "APPTAINERENV_" if Path(runtime).resolve().name == "apptainer" else "SINGULARITYENV_"
    outside = {name: value for name, value in host.items() if name != "LD_PRELOAD"}
    passed = {prefix + k: value for k, value in host.items() if k.startswith(PASSED_IN)}
    # The home folder is bound, and packages in ~/.local would hide the image's.
    inside = {prefix + k: value for k, value in {"PYTHONNOUSERSITE": "1", **own}.items()}
    return passed | outside | inside
