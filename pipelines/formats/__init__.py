"""The ways in which a set of image files can be laid out. A login node can run all of this.

A format is a module with three functions:

    recognises(path) -> bool
    entries(path, split, watch) -> Iterator[Entry]
    folders(path) -> list[Path]        what a container must show

`entries` calls `watch` with each file or folder before it reads it. A cached index is used for as
long as none of those has changed. Ours use `watch` as a `Listing`, which also holds the user's
choices, and counts what they leave out. A module's `KEYS` are the choices that it heeds.

Arrays and Parquet hold the images themselves, so they need no list. `stores.py` finds their files.
"""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from hpc.errors import InputError
from pipelines.config import NO_CHOICES, Choices
from pipelines.formats.listing import Listing

FORMATS = ("coco", "shards", "filelist", "folder", "image")
"""The modules of this package. The first that recognises a path reads it."""

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".jp2", ".avif", ".heic", ".heif", ".npy",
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
    listing = Listing.of(watch)
    format_ = _format_of(path, listing.choices)
    if format_ is None:
        kinds = (
            "a folder, a list (.txt, .csv), COCO annotations (.json), shards (.tar), arrays "
            "(.npy, .npz, .h5, .zarr) or Parquet. If it is, set data.format"
        )
        raise InputError(f"{path} is not {kinds}." if path.exists() else f"{path} does not exist.")
    check_keys(path, split, listing, getattr(format_, "KEYS", ()))
    found = format_.entries(path, split, listing)
    if listing.choices.held_out:
        top = base(path)
        found = (
            each for each in found if not listing.holds_out(f"{top}/{each.shard or each.name}")
        )
    first = next(found, None)
    if first is None:
        lines = [f"{path} holds no images ({', '.join(EXTENSIONS)}).", *listing.remarks.sentences()]
        raise InputError("\n".join(lines[:3]))
    yield first
    yield from found


def folders(path: Path, split: Split = "train", choices: Choices = NO_CHOICES) -> list[Path]:
    format_ = _format_of(path, choices)
    if format_ and "root" in getattr(format_, "KEYS", ()):
        return list(format_.folders(path, split, Listing(choices)))
    return list(format_.folders(path)) if format_ else []


def check_keys(path: Path, split: Split, listing: Listing, heeded: tuple[str, ...]) -> None:
    """The same keys serve both paths, so one that means nothing here may be for the other."""
    given = listing.choices._replace(
        format=None, held_out=None, labels=listing.choices.labels * listing.wants_labels
    )
    for key, value in given._asdict().items():
        if value and key not in heeded and split == "train":
            listing.remarks.note(f"data.{key} has no effect on {path}.")


def base(path: Path) -> Path:
    """Return the folder at which an entry's relative names start."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _format_of(path: Path, choices: Choices) -> ModuleType | None:
    if choices.format:
        name = "filelist" if choices.format == "list" else choices.format
        fits = {"folder": path.is_dir(), "filelist": path.is_file()}.get(name, True)
        if path.exists() and not fits:
            raise InputError(f"data.format is {choices.format}, but {path} is none.")
        return importlib.import_module(f"{__name__}.{name}") if fits else None
    modules = (importlib.import_module(f"{__name__}.{name}") for name in FORMATS)
    return next((module for module in modules if module.recognises(path)), None)
