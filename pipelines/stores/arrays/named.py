"""Reading images and labels from named arrays: those of NumPy, HDF5 or Zarr."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines.formats import Layout, Split
from pipelines.formats.listing import Remarks, in_words
from pipelines.formats.names import of_split
from pipelines.stores.arrays.packed import unpacked
from pipelines.stores.arrays.part import Part
from pipelines.stores.labels import Labels, labels_from, labels_of_texts, text_of

Arrays = Mapping[str, Any]
"""Each has a `shape`, a `dtype` and `chunks`, and can be sliced along its first axis. A file that
is itself an array has it under the name ""."""

_CLASS_NAMES = ("classes", "class_names", "label_names")


def part_of(path: Path, arrays: Arrays, layout: Layout, split: Split, remarks: Remarks) -> Part:
    if layout.image_per == "array":
        return _image_per_array(path, arrays, layout, split, remarks)
    # Where each file is one image, a file's only array may have any name.
    (name,) = arrays if layout.images is None else [layout.images]
    if gone := [each for each in (name, *layout.labels) if each not in arrays]:
        raise InputError(f"{path} has no array {gone[0]}. It has {in_words(arrays) or 'none'}.")
    array = unpacked(arrays[name])
    rows, encoded = array.shape[0], holds_files(array)
    length = array.chunks[0] if array.chunks else 1

    def read(start: int, end: int) -> Any:
        return [bytes(row) for row in array[start:end]] if encoded else array[start:end]

    return Part(
        name=str(path / name),
        rows=rows,
        row_bytes=len(read(0, 1)[0]) if encoded and rows else size_of(array) / max(rows, 1),
        read=read,
        chunk_starts=range(0, rows, length) if length > 1 else (),
        encoded=encoded,
        labels=_labels(path, arrays, rows, layout, remarks) if layout.labels else None,
        shape=tuple(array.shape),
    )


def pictures_in(arrays: Arrays) -> list[str]:
    return [name for name, each in arrays.items() if len(each.shape) in (2, 3)]


def has_rows(array: Any, rows: int) -> bool:
    """MATLAB's users store a list of labels as one row."""
    return bool(array.shape[:1] == (rows,) or array.shape == (1, rows))


def holds_files(array: Any) -> bool:
    return len(array.shape) == 1 and array.dtype.kind in "OSV" and not array.dtype.names


def size_of(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)


def _labels(path: Path, arrays: Arrays, rows: int, layout: Layout, remarks: Remarks) -> Labels:
    for name in layout.labels:
        if not has_rows(arrays[name], rows) or math.prod(arrays[name].shape) > 100_000 * rows:
            raise InputError(
                f"data.labels is {name}, which is shaped {arrays[name].shape}. {path} needs a "
                f"label or a row of numbers for each of its {rows:,} images."
            )
    columns = [np.asarray(unpacked(arrays[name])[:]).reshape(rows, -1) for name in layout.labels]
    titles: Any = next((arrays[name][:] for name in _CLASS_NAMES if name in arrays), [])
    values = np.column_stack(columns) if columns[1:] else columns[0]
    names = [str(text_of(title)) for title in titles]
    return labels_from(values, remarks, names, layout.first_label)


def _image_per_array(
    path: Path, arrays: Arrays, layout: Layout, split: Split, remarks: Remarks
) -> Part:
    """Such a file is like a folder: an image's class is the top group that it is in."""
    pictures = pictures_in(arrays)
    names = of_split(pictures, split)
    for name in sorted(arrays.keys() - {*pictures}):
        remarks.leave_out("arrays that are not shaped like an image", name)
    for name in sorted({*pictures} - {*names}):
        remarks.leave_out("arrays of another split", name)
    shared = os.path.commonpath(names)
    inside = [name.removeprefix(shared).lstrip("/") for name in names]
    groups = [name.partition("/")[0] if "/" in name else None for name in inside]
    return Part(
        name=str(path),
        rows=len(names),
        row_bytes=size_of(arrays[names[0]]),
        read=lambda start, end: [arrays[name][:] for name in names[start:end]],
        labels=labels_of_texts(groups) if layout.labels and len({*groups}) > 1 else None,
    )
