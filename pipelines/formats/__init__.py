"""The ways in which a set of image files can be laid out. A login node can run all of this.

A format is a module with three functions:

    recognises(path) -> bool
    entries(path, split, watch) -> Iterator[Entry]
    folders(path) -> list[Path]        what a container must show

`entries` calls `watch` with each file or folder before it reads it. A cached index is used for as
long as none of those has changed.
"""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from hpc.errors import InputError

FORMATS = ("coco", "shards", "filelist", "folder")
"""The modules of this package. The first that recognises a path reads it."""

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".jp2", ".avif",
)  # fmt: skip

Split = Literal["train", "val"]
"""Which part to take, of a set that has both."""

Watch = Callable[[Path], None]


class Entry(NamedTuple):
    name: str
    """The file's path, absolute or from `base`. In a shard, its name there."""

    label: str | None = None
    shard: str | None = None
    """The file that holds the image, in the `size` bytes from `offset`."""

    offset: int = 0
    size: int = 0


def entries(path: Path, split: Split, watch: Watch = lambda path: None) -> Iterator[Entry]:
    """Yield the images at a path, in an order that is the same anywhere. There is at least one."""
    format_ = _format_of(path)
    if format_ is None:
        kinds = "a folder, a list (.txt, .csv), COCO annotations (.json) or shards (.tar)"
        raise InputError(f"{path} is not {kinds}." if path.exists() else f"{path} does not exist.")
    found = format_.entries(path, split, watch)
    first = next(found, None)
    if first is None:
        raise InputError(f"{path} holds no images ({', '.join(EXTENSIONS)}).")
    yield first
    yield from found


def folders(path: Path) -> list[Path]:
    format_ = _format_of(path)
    return list(format_.folders(path)) if format_ else []


def base(path: Path) -> Path:
    """Return the folder at which an entry's relative names start."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _format_of(path: Path) -> ModuleType | None:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in FORMATS)
    return next((module for module in modules if module.recognises(path)), None)
