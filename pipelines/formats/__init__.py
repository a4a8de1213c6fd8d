"""From a path to its Layout, and to the image files that it lists. A login node can run this.

A format that lists image files is a module with three functions:

    recognises(path) -> bool
    entries(path, split, watch) -> Iterator[Entry]
    folders(path) -> list[Path]        what a container must show

`entries` calls `watch` with each file or folder before it reads it. A cached index is used for as
long as none of those has changed. `watch` is a `Listing`, which also holds the user's choices, and
counts what is left out. A module's `KEYS` are the choices that it heeds. If an image has a file for
each band, those entries follow one another.

Arrays and tables hold the images themselves. Their table is `stores.KINDS`.
"""

import importlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from types import ModuleType

from hpc import catalog
from hpc.errors import InputError
from pipelines.choices import NO_CHOICES, READING_KEYS, Choices
from pipelines.config import Location
from pipelines.formats import patterns, published, shards, stores
from pipelines.formats.conventions import splits
from pipelines.formats.layout import Layout
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import EXTENSIONS, SLIDES, Split, base, holds_arrays

__all__ = ["Entry", "Layout", "Split", "entries", "folders", "format_of", "resolve"]

FORMATS = ("coco", "filelist", "folder", "zip", "shards", "image")
"""The modules of this package. The first that recognises a path reads it."""

USERS_OWN, PUBLISHED = "own", "published"
"""These two formats have no layout to decide."""

A_SLIDE = (
    "a slide, which is read in tiles.\n"
    "Set data.tile_size, such as to 256, and data.tile_resolution, such as to 0.5."
)


def format_of(location: Location, split: Split, choices: Choices = NO_CHOICES) -> str:
    """Return the format that reads a location. Every command asks here."""
    if choices.tiling and (choices.is_users_own or not isinstance(location, Path)):
        raise InputError("data.tile_size needs a path of files, with no format of your own.")
    if choices.is_users_own:
        return USERS_OWN
    if not isinstance(location, Path):
        return PUBLISHED
    if (choices.format, location.suffix.lower()) == ("hdf5", ".mat") and not choices.as_stored:
        return "matlab"  # As plain HDF5, its images would be transposed.
    if choices.format and not (choices.tiling and choices.format in stores.KINDS):
        return _as_told(location, choices.format)
    if choices.tiling:
        return _of_tiles(location)
    if published.find(location, split):
        return PUBLISHED
    found = next((name for name in FORMATS if _module(name).recognises(location)), None)
    if found != "coco":  # A folder's files may be stores, and so may an .npy file.
        found = "shards" if shards.is_packed(location) else stores.kind_of(location) or found
    if found:
        return found
    if not location.exists():
        raise InputError(f"{location} does not exist.")
    raise InputError(
        f"{location} is not a folder, a list (.txt, .csv), COCO annotations (.json), shards "
        "(.tar), a zip file, arrays (.npy, .npz, .h5, .zarr, .mat), Parquet or Arrow. If it is, "
        "set data.format."
    )


def resolve(location: Location, split: Split, choices: Choices = NO_CHOICES) -> Layout:
    """Decide how a location is read. A store is opened for this, which needs its library."""
    format_ = format_of(location, split, choices)
    if format_ in stores.KINDS:
        settle: Callable[..., Layout] = catalog.load("pipelines.stores.arrays.opening:settle")
        return settle(location, format_, split, choices)
    keys = {"channel_axis", *keys_of(format_)} & {each.name for each in fields(Layout)}
    given = {key: getattr(choices, key) for key in keys - {"format"}}
    layout = Layout(format=format_, bands=choices.bands * ("images" in keys), **given)
    if choices.tiling:
        told = {key: getattr(choices, key) for key in ("masks", "labels", "tiling")}
        return replace(layout, **told)
    if choices.labels == ("none",):
        layout = replace(layout, labels=choices.labels)
    if choices.masks == ("none",):
        layout = replace(layout, masks=choices.masks)
    if format_ == "shards" and choices.channel_axis == "auto":
        return replace(layout, channel_axis=shards.channel_axis(Path(location)))
    return layout


def keys_of(format_: str) -> Collection[str]:
    """Return the keys that a format heeds. Every one also takes `data.labels=none`."""
    if lists_files(format_):
        return ("format", *getattr(_module(format_), "KEYS", ()))
    return {
        PUBLISHED: (),
        USERS_OWN: ("format", "images", "labels", "first_label", "masks", "axes"),
        **dict.fromkeys(stores.TABLES, {*READING_KEYS} - {"hdu"}),
    }.get(format_, {*READING_KEYS} - {"root", "hdu"})


def lists_files(format_: str) -> bool:
    return format_ not in (USERS_OWN, PUBLISHED, *stores.KINDS)


def entries(path: Path, format_: str, split: Split, listing: Listing) -> Iterator[Entry]:
    """Yield the images at a path, in an order that is the same anywhere. There is at least one."""
    module, top = _module(format_), base(path)
    found = module.entries(path, split, listing)
    if listing.choices.held_out:
        found = (
            each for each in found if not listing.holds_out(f"{top}/{each.shard or each.name}")
        )
    first = next(found, None)
    splits.check_keys(path, split, listing)
    if first is None:
        lines = [f"{path} holds no images ({', '.join(EXTENSIONS)}).", *listing.remarks.sentences()]
        raise InputError("\n".join(lines[:3]))
    for entry in chain([first], found):
        if entry.name.lower().endswith(SLIDES) and not listing.choices.tiling:
            raise InputError(f"{entry.name} is {A_SLIDE}")
        yield entry


def folders(
    location: Location | None, split: Split = "train", choices: Choices = NO_CHOICES
) -> list[Path]:
    """Return the folders to bind into a container. Errors in the data are reported later."""
    root = [choices.root] if choices.root else []
    if not isinstance(location, Path):
        return root
    try:
        if lists_files(format_ := format_of(location, split, choices)):
            module = _module(format_)
            if "root" in getattr(module, "KEYS", ()):
                return list(module.folders(location, split, Listing(choices)))
            return list(module.folders(location))
    except (InputError, OSError):
        if not location.exists():
            return root
    return [base(location), *root]


def _of_tiles(path: Path) -> str:
    """Every file is then one large image, whatever else it could hold."""
    if patterns.is_pattern(path) or (path.is_dir() and not holds_arrays(path.name)):
        return "folder"
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if _module("filelist").recognises(path):
        return "filelist"
    if _module("image").recognises(path) or holds_arrays(path.name):
        return "image"
    raise InputError(
        f"data.tile_size takes a large image, or a folder or list of them: not {path}."
    )


def _as_told(path: Path, format_: str) -> str:
    if not {"folder": path.is_dir() or patterns.is_pattern(path), "list": path.is_file()}.get(
        format_, True
    ):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        raise InputError(f"data.format is {format_}, but {path} is none.")
    return "filelist" if format_ == "list" else format_


def _module(format_: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{format_}")
