"""Finding the files that hold many images each: arrays, tables and tar files.

`pipelines.stores.arrays` reads the first two, which are called stores.
"""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from pipelines.formats import patterns, signatures
from pipelines.formats.conventions import masks, splits
from pipelines.formats.listing import Listing, in_words
from pipelines.formats.names import (
    Split,
    base,
    is_image,
    is_litter,
    is_preview,
    nearly_all,
    partners_of,
)

KINDS = {
    "npy": (".npy", ".npz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".nc"),
    "zarr": (".zarr", ".zarr.zip"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
    "matlab": (".mat",),
}
TABLES = ("parquet", "arrow")
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_SAMPLED, _DEPTH = 1000, 3


def kind_of(path: Path) -> str | None:
    """Return the kind of store at a path, or `shards` for tar files, or None for anything else."""
    if patterns.is_pattern(path) and path.suffix.lower() == ".npy":
        return "npy" if _has_labels(patterns.expand(path)) else None
    if not path.is_dir() or _is_zarr(path):
        return _kind_of_one(path) if path.exists() or patterns.is_pattern(path) else None
    first = list(islice(_walk(path, _DEPTH), _SAMPLED))
    if _has_labels(first):
        return "npy"
    pictures = sum(is_image(x.name) and not is_preview(str(x.relative_to(path))) for x in first)
    tars = {file.with_suffix(".parquet") for file in first if file.suffix == ".tar"}
    others = (x for x in first if not (is_image(x.name) or x in tars))  # A tar may have a table.
    kinds = Counter(_kind_of_one(file) or "" for file in others)
    del kinds[""]
    if not kinds:
        return None
    pictures += sum(map(signatures.is_bare_dicom, first))
    if pictures > 1:  # One picture alone is no data set. MATLAB's files beside many describe them.
        kinds["folder"], kinds["matlab"] = pictures, 0
    kinds = +kinds
    if not (kind := nearly_all(kinds)):
        raise InputError(
            f"{path} holds several kinds of data. Set data.format to {' or '.join(sorted(kinds))}."
        )
    return None if kind == "folder" else kind


def files_of(path: Path, kind: str, split: Split, listing: Listing) -> list[Path]:
    """Return the stores or the tar files of one split, in order."""
    if not (path.exists() or patterns.is_pattern(path)):
        raise InputError(f"{path} does not exist.")
    if path.exists() and (not path.is_dir() or _is_zarr(path)):
        return [path]
    top, names = base(path), []
    found = sorted(_walk(path, _DEPTH), key=str) if path.is_dir() else patterns.expand(path)
    for name in (str(x.relative_to(top)) for x in found if not listing.holds_out(str(x))):
        if path.is_dir() and _kind_of_one(top / name) != kind:
            listing.remarks.leave_out(f"files that are not {kind}", name)
        elif path.is_dir() and kind == "arrow" and Path(name).name.startswith("cache-"):
            listing.remarks.leave_out("files in which Hugging Face caches its results", name)
        elif masks.is_named_mask(name, path, listing):
            listing.remarks.leave_out("files, which are masks", name)
        else:
            names.append(name)
    if not names:
        raise InputError(f"{path} holds no {kind} files.")
    names = [str(file.relative_to(top)) for file in _without_labels([top / x for x in names])]
    masks.refuse_masks(names, path, listing)
    is_declared = (top / "dataset_dict.json").exists()  # Each folder is then a split.
    split_of = {x: os.path.dirname(x).lower() if is_declared else splits.named_in(x) for x in names}  # noqa: PTH120
    if taken := splits.choose({*split_of.values()}, path, split, listing):
        for name in (name for name in split_of if split_of[name] not in taken):
            listing.remarks.leave_out(splits.others(split_of[name], "files"), name)
        names = [name for name in names if split_of[name] in taken]
    if len(folders := sorted({os.path.dirname(name) for name in names})) > 1:  # noqa: PTH120
        listing.remarks.note(f"The files in {in_words(folders)} are read as one set.")
    return [top / name for name in names]


def _has_labels(files: list[Path]) -> bool:
    """images.npy beside labels.npy is a store, and not two images."""
    names = {file.name.lower() for file in files}
    return len(files) < _SAMPLED and any(
        n.endswith(".npy") and partners_of(n) & names for n in names
    )


def _without_labels(files: list[Path]) -> list[Path]:
    """A file of labels is opened by the file of images that it goes with."""
    every = {file.parent / file.name.lower() for file in files}
    return [
        file for file in files if every.isdisjoint(file.parent / x for x in partners_of(file.name))
    ]


def _kind_of_one(path: Path) -> str | None:
    name = path.name.lower()
    named = (
        kind for kind, endings in (KINDS | {"shards": (".tar",)}).items() if name.endswith(endings)
    )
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
