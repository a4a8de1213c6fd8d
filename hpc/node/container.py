"""The image and the folders that a program gets in its container, whichever runtime starts it."""

import hashlib
import logging
import os
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hpc.errors import InputError, Problem
from hpc.node import runtimes
from hpc.node.runtimes import Mount
from hpc.settings.config import ContainerConfig, Recipe
from hpc.settings.values import Address
from hpc.storage import cache, files

log = logging.getLogger(__name__)

SITE_FILES = ("/etc/nccl.conf", "/opt/microsoft")
"""These are bound into the container if they exist. Add nothing under /dev: it is shared already,
and a bind is mounted nodev, which would lock NCCL out of /dev/infiniband."""

_LINK_SEARCH_FOLDERS = 20
_LINK_SEARCH_ENTRIES = 2000


def runtime_for(config: ContainerConfig) -> runtimes.Runtime:
    return runtimes.named(runtimes.choose(config.runtime, config.image))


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
    folder, name = cache.folder() / "images", cache.key(address)
    suffixes = [runtimes.named(each).SUFFIX for each in runtimes.NAMES]
    pulled = [file for suffix in suffixes if (file := folder / f"{name}{suffix}").exists()]
    # The login node may have no runtime, and needs none to use an image that was pulled before.
    if pulled and recipe.container.runtime == "auto":
        image = pulled[0]
    else:
        image = folder / f"{name}{runtime_for(recipe.container).SUFFIX}"
    if image.exists():
        log.info(f"Using the copy of {address} in {image}. Remove it to pull again.")
    else:
        log.info(f"Pulling {address} to {image}.")
        folder.mkdir(parents=True, exist_ok=True)
        partial = image.with_name(f".{image.name}.{os.getpid()}{files.PARTIAL}")
        try:
            for line in runtime_for(recipe.container).pull(address, partial):
                if subprocess.run(line).returncode != 0:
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
        if os.access(path, os.F_OK)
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
        # What we may not read, such as lost+found, needs no bind. If it matters, listing says so.
        if not os.access(here, os.R_OK | os.X_OK):
            continue
        with os.scandir(here) as scan:
            entries = [Path(entry) for entry in islice(scan, _LINK_SEARCH_ENTRIES)]
        for entry in (entry for entry in entries if os.access(entry, os.F_OK)):
            if entry.is_symlink():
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
