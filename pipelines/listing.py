"""Finding the images in a folder. It needs no image library, so a login node can run it."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpc import heartbeat
from hpc.errors import InputError

EXTENSIONS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".jp2", ".avif",
)  # fmt: skip
LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")
DEMO_COUNTS = {"train": 5000, "val": 1000}


def image_names(folder: Path) -> Iterator[str]:
    """Yield the path, relative to `folder`, of every image under it. There is at least one.

    The order depends on the names alone, so it is the same on every rank and file system.
    """
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}.")
    names = _walk(folder, "", frozenset())
    first = next(names, None)
    if first is None:
        raise InputError(f"{folder} holds no images ({', '.join(EXTENSIONS)}).")
    yield first
    yield from names


def class_of(name: str) -> str | None:
    """An image's class is the top folder that it is in."""
    folder, slash, _ = name.partition("/")
    return folder if slash else None


def _walk(folder: Path, prefix: str, parents: frozenset[Path]) -> Iterator[str]:
    heartbeat.beat(f"{heartbeat.STARTING}: listing the images")
    real = folder.resolve()
    if real in parents:  # a symlink back up the tree
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: os.fsencode(entry.name))
    except OSError as error:
        raise InputError(f"{folder} can't be listed: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in LITTER:
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", parents | {real})
        elif entry.name.lower().endswith(EXTENSIONS):
            yield prefix + entry.name
        elif entry.is_symlink() and not Path(entry).exists():
            # It may be a whole class, and training without it would go unnoticed.
            raise InputError(
                f"{entry.path} links to {Path(entry).readlink()}, which does not exist here.\n"
                "In a container, add that folder to container.binds."
            )
