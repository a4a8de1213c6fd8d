"""Choosing the images and the labels among named arrays: those of NumPy, HDF5 or Zarr."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines.formats import Split
from pipelines.formats.listing import (
    IMAGE_NAMES,
    LABEL_NAMES,
    Listing,
    for_split,
    in_words,
    not_found,
    of_split,
    words_of,
)
from pipelines.stores.arrays.packed import unpacked
from pipelines.stores.arrays.part import Labels, Part, labels_from, labels_of_texts, text_of

Arrays = Mapping[str, Any]
"""Each has a `shape`, a `dtype` and `chunks`, and can be sliced along its first axis."""

MANY_ARRAYS = 32
_CLASS_NAMES = ("classes", "class_names", "label_names")


def part_of(
    path: Path, arrays: Arrays, split: Split, listing: Listing, images: str | None = None
) -> Part:
    """`images` names the array of images, where there is no choice."""
    pictures = [name for name, each in arrays.items() if len(each.shape) in (2, 3)]
    is_one_each = len(pictures) > max(MANY_ARRAYS, len(arrays) / 2)
    if is_one_each and not (images or listing.choices.images):
        return _one_image_each(path, arrays, pictures, split, listing)
    name = images or _images(path, arrays, split, listing)
    array = unpacked(arrays[name])
    if not array.shape:
        raise InputError(f"{path} holds a single value, or a pickled object, and no images.")
    rows, encoded = array.shape[0], _holds_files(array)
    length = array.chunks[0] if array.chunks else 1

    def read(start: int, end: int) -> Any:
        return [bytes(row) for row in array[start:end]] if encoded else array[start:end]

    return Part(
        name=str(path if images else path / name),
        rows=rows,
        row_bytes=len(read(0, 1)[0]) if encoded and rows else _size(array) / max(rows, 1),
        read=read,
        chunk_starts=range(0, rows, length) if length > 1 else (),
        encoded=encoded,
        labels=_labels(path, arrays, name, split, listing) if listing.wants_labels else None,
        shape=tuple(array.shape),
    )


def _images(path: Path, arrays: Arrays, split: Split, listing: Listing) -> str:
    if listing.choices.images:
        return _named("images", listing.choices.images, path, arrays, split)
    possible = [
        name
        for name, each in arrays.items()
        if (len(each.shape) > 1 and each.dtype.kind in "buif")
        or (_holds_files(each) and _says(name, IMAGE_NAMES))
    ]
    if not possible:
        raise InputError(f"{path} has no array of images. It has {in_words(arrays) or 'nothing'}.")

    def preference(name: str) -> tuple[bool, bool, int]:
        is_label = _says(name, (*LABEL_NAMES, "mask", "masks"))
        return is_label, not _says(name, IMAGE_NAMES), -_size(arrays[name])

    name = min(of_split(possible, split), key=preference)
    listing.remarks.chose("images", name, (n for n in possible if not _says(n, LABEL_NAMES)))
    return name


def _labels(
    path: Path, arrays: Arrays, images: str, split: Split, listing: Listing
) -> Labels | None:
    rows = arrays[images].shape[0]
    names = [_named("labels", each, path, arrays, split) for each in listing.choices.labels]
    names = names or _likely_labels(arrays, images, listing)
    for name in names:
        if not _has_rows(arrays[name], rows) or math.prod(arrays[name].shape) > 100_000 * rows:
            raise InputError(
                f"data.labels is {name}, which is shaped {arrays[name].shape}. {path} needs a "
                f"label or a row of numbers for each of its {rows:,} images."
            )
    if not names:
        return None
    columns = [np.asarray(unpacked(arrays[name])[:]).reshape(rows, -1) for name in names]
    titles: Any = next((arrays[name][:] for name in _CLASS_NAMES if name in arrays), [])
    values = np.column_stack(columns) if columns[1:] else columns[0]
    return labels_from(values, listing.remarks, [str(text_of(title)) for title in titles])


def _likely_labels(arrays: Arrays, images: str, listing: Listing) -> list[str]:
    """y_train goes with x_train, and test/labels with test/images."""

    def rest(name: str) -> set[str]:
        return {*words_of(name)} - {*IMAGE_NAMES, *LABEL_NAMES, "npy"}

    possible = [
        name
        for name, each in arrays.items()
        if name != images and _has_rows(each, arrays[images].shape[0])
        if sum(length > 1 for length in each.shape) <= 2
    ]
    # Beside a list of x, y is a coordinate.
    is_map = "x" in arrays and len(arrays["x"].shape) == 1
    usual = [name for name in possible if _says(name, LABEL_NAMES) and not (is_map and name == "y")]
    paired = [name for name in usual if rest(name) == rest(images)]
    likely = paired or [name for name in usual if not rest(name)]
    if likely:
        listing.remarks.chose("labels", likely[0], possible)
    elif possible:
        choices = in_words(possible)
        listing.remarks.note(f"No array was taken for labels. data.labels can choose {choices}.")
    return likely[:1]


def _one_image_each(
    path: Path, arrays: Arrays, names: list[str], split: Split, listing: Listing
) -> Part:
    """Such a file is like a folder: an image's class is the top group that it is in."""
    for name in sorted(arrays.keys() - {*names}):
        listing.remarks.leave_out("arrays that are not shaped like an image", name)
    listing.remarks.note("Each array is one image. data.images can choose one that holds many.")
    own = {*of_split(names, split)}
    for name in (name for name in names if name not in own):
        listing.remarks.leave_out("arrays of another split", name)
    names = [name for name in names if name in own]
    shared = os.path.commonpath(names)
    inside = [name.removeprefix(shared).lstrip("/") for name in names]
    groups = [name.partition("/")[0] if "/" in name else None for name in inside]
    return Part(
        name=str(path),
        rows=len(names),
        row_bytes=_size(arrays[names[0]]),
        read=lambda start, end: [arrays[name][:] for name in names[start:end]],
        labels=labels_of_texts(groups) if listing.wants_labels and len({*groups}) > 1 else None,
    )


def _named(key: str, given: str, path: Path, arrays: Arrays, split: Split) -> str:
    for name in for_split(given.strip("/"), split):
        for spelling in (name, f"{name}.npy", Path(name).name):
            if spelling in arrays:
                return spelling
    raise not_found(key, given, path, arrays)


def _has_rows(array: Any, rows: int) -> bool:
    """MATLAB's users store a list of labels as one row."""
    return bool(array.shape[:1] == (rows,) or array.shape == (1, rows))


def _says(name: str, words: tuple[str, ...]) -> bool:
    return any(word in words for word in words_of(name.rpartition("/")[2]))


def _holds_files(array: Any) -> bool:
    return len(array.shape) == 1 and array.dtype.kind in "OSV" and not array.dtype.names


def _size(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)
