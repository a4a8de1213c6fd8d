"""Finding the files of a store: arrays or a table that hold the images themselves.

`pipelines.stores.arrays` reads them.
"""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import patterns
from pipelines.formats.listing import Listing, in_words
from pipelines.formats.names import Split, is_image, is_litter, of_split, partner_of

KINDS = {
    "npy": (".npy", ".npz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".nc"),
    "zarr": (".zarr", ".zarr.zip"),
    "parquet": (".parquet", ".pq"),
}
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_SAMPLED = 1000


def kind_of(path: Path) -> str | None:
    """A folder is a store if it has stores and hardly an image, or a few arrays with labels."""
    if not path.is_dir() or _is_zarr(path):
        return _kind_of_one(path) if path.exists() or patterns.is_pattern(path) else None
    first = list(islice(_walk(path, depth=3), _SAMPLED))
    names = {file.name.lower() for file in first}
    if len(first) < 50 and any(n.endswith(".npy") and partner_of(n) in names for n in names):
        return "npy"
    others = [file for file in first if is_image(file.name) or file.suffix == ".tar"]
    kinds = [kind for file in first if not is_image(file.name) and (kind := _kind_of_one(file))]
    is_store = kinds and len(others) <= 1 + len(kinds) // 10
    return max(sorted(set(kinds)), key=kinds.count) if is_store else None


def files_of(path: Path, kind: str, split: Split, listing: Listing) -> list[Path]:
    if patterns.is_pattern(path):
        return _without_labels(patterns.expand(path))
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() or _is_zarr(path):
        return [path]
    found = (file for file in _walk(path, depth=3) if not listing.holds_out(str(file)))
    names = sorted(str(file.relative_to(path)) for file in found)
    own = [name for name in names if _kind_of_one(path / name) == kind]
    taken = of_split(own, split)
    for name in sorted({*names} - {*taken}):
        reason = "files of another split" if name in own else f"files that are not {kind}"
        listing.remarks.leave_out(reason, name)
    if not taken:
        raise InputError(f"{path} holds no {' or '.join(KINDS[kind])} files.")
    if len(folders := sorted({os.path.dirname(name) for name in taken})) > 1:  # noqa: PTH120
        listing.remarks.note(f"The files in {in_words(folders)} are read as one set.")
    return _without_labels([path / name for name in taken])


def _without_labels(files: list[Path]) -> list[Path]:
    """A file of labels is opened by the file of images that it goes with."""
    every = {file.parent / file.name.lower() for file in files}
    return [file for file in files if file.parent / str(partner_of(file.name)) not in every]


def _kind_of_one(path: Path) -> str | None:
    name = path.name.lower()
    named = (kind for kind, endings in KINDS.items() if name.endswith(endings))
    return next(named, "zarr" if _is_zarr(path) else None)


def _is_zarr(path: Path) -> bool:
    return os.path.isdir(path) and any(os.path.exists(path / mark) for mark in _ZARR_MARKS)  # noqa: PTH110, PTH112


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """Yield a folder's own files, and then those of the folders in it."""
    inside = []
    try:
        with os.scandir(folder) as scan:
            for path in (Path(entry) for entry in scan if not is_litter(entry.name)):
                if depth and os.path.isdir(path) and not _is_zarr(path):  # noqa: PTH112
                    inside.append(path)
                else:
                    yield path
    except OSError as error:
        raise InputError(f"{folder} can't be listed: {error.strerror}.") from None
    for path in sorted(inside):
        yield from _walk(path, depth - 1)
