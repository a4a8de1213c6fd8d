"""Reading images and labels from named arrays: those of NumPy, HDF5 or Zarr."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import InputError
from pipelines.formats import Layout
from pipelines.formats.conventions import axes, splits
from pipelines.formats.listing import Remarks, in_words
from pipelines.stores.arrays.packed import unpacked
from pipelines.stores.arrays.part import Part
from pipelines.stores.arrays.planes import planes_of
from pipelines.stores.labels import Labels, labels_from, labels_of_texts, text_of

Arrays = Mapping[str, Any]
"""Each has a `shape`, a `dtype` and `chunks`, and can be sliced. A file that is itself an array has
it under the name ""."""

CLASS_NAMES = ("classes", "class_names", "label_names")
MOST_NUMBERS_IN_A_LABEL = 100_000


def part_of(path: Path, arrays: Arrays, layout: Layout, remarks: Remarks) -> Part:
    if layout.image_per == "array":
        return _image_per_array(path, without_masks(arrays, layout.masks), layout, remarks)
    # Where each file is one image, a file's only array may have any name.
    (name,) = arrays if layout.images is None else [layout.images]
    if gone := [each for each in (name, *layout.labels) if each not in arrays]:
        raise InputError(f"{path} has no array {gone[0]}. It has {in_words(arrays) or 'none'}.")
    array = unpacked(arrays[name], as_stored=layout.as_stored)
    letters = layout.axes and axes.checked(layout.axes, path / name, array.shape)
    part = _images(str(path / name), array, letters)
    if not layout.labels:
        return part
    labels = _labels(path, arrays, count_of(array.shape, letters), layout, remarks)
    # The planes of a volume have its label.
    return replace(part, labels=labels.repeated(part.rows // max(1, len(labels.numbers))))


def is_in_rows(letters: str | None) -> bool:
    """Whether the images lie along the first axis, and need no rearranging."""
    return not letters or (letters[0] == "n" and letters[1:] in axes.PLAIN)


def count_of(shape: Sequence[int], letters: str | None) -> int:
    """Return how many labels an array needs."""
    return next((shape[at] for at in axes.outer(letters or "n")), 1)


def names_of_axes(array: Any) -> list[str | None]:
    """Zarr 3 and xarray name an array's axes. netCDF attaches a list of coordinates to each."""
    if hasattr(array, "dims"):
        scales = (next((x.name for x in axis.values()), "") for axis in array.dims)
        return [x.label or y.rpartition("/")[2] for x, y in zip(array.dims, scales, strict=True)]
    names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    return list(names or getattr(array, "attrs", {}).get("_ARRAY_DIMENSIONS", []))


def without_masks(arrays: Arrays, masks: Sequence[str]) -> Arrays:
    """`data.masks` names an array in every split, a group, or how the arrays' names end."""
    kinds = [f" {splits.without_split(each)} " for each in masks if each != "none"]
    words = {name: f" {splits.without_split(name)} " for name in arrays if kinds}
    return {name: arrays[name] for name in arrays if not any(x in words[name] for x in kinds)}


def pictures_in(arrays: Arrays) -> list[str]:
    return [name for name, each in arrays.items() if len(each.shape) in (2, 3)]


def has_rows(array: Any, rows: int) -> bool:
    """MATLAB's users store a list of labels as one row. One image may have a bare label."""
    return bool(array.shape[:1] == (rows,) or array.shape == (1, rows)) or (
        rows == 1 and len(array.shape) < 2
    )


def is_column(array: Any, rows: int) -> bool:
    return has_rows(array, rows) and sum(length > 1 for length in array.shape) <= 1 + (rows > 1)


def holds_files(array: Any) -> bool:
    return len(array.shape) == 1 and array.dtype.kind in "OSV" and not array.dtype.names


def size_of(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)


def _images(name: str, array: Any, letters: str | None) -> Part:
    if letters in axes.PLAIN:
        return Part(name=name, rows=1, row_bytes=size_of(array), read=lambda *_: [array[:]])
    if letters and not is_in_rows(letters):
        return planes_of(name, array, letters)
    rows, encoded = array.shape[0], holds_files(array)
    length = array.chunks[0] if array.chunks else 1

    def read(start: int, end: int) -> Any:
        return [bytes(row) for row in array[start:end]] if encoded else array[start:end]

    return Part(
        name=name,
        rows=rows,
        row_bytes=len(read(0, 1)[0]) if encoded and rows else size_of(array) / max(rows, 1),
        read=read,
        chunk_starts=range(0, rows, length) if length > 1 else (),
        encoded=encoded,
    )


def _labels(path: Path, arrays: Arrays, rows: int, layout: Layout, remarks: Remarks) -> Labels:
    for name in layout.labels:
        shape = arrays[name].shape
        if not has_rows(arrays[name], rows) or math.prod(shape) > MOST_NUMBERS_IN_A_LABEL * rows:
            raise InputError(
                f"the array {name} is shaped {shape}. For labels, groups or splits, {path} needs "
                f"a value or a row of numbers for each of its {rows:,} images."
            )
    columns = [np.asarray(unpacked(arrays[name])[()]).reshape(rows, -1) for name in layout.labels]
    titles: Any = next((arrays[name][:] for name in CLASS_NAMES if name in arrays), [])
    values = np.column_stack(columns) if columns[1:] else columns[0]
    names = [str(text_of(title)) for title in titles] * (layout.labels != (layout.split,))
    return labels_from(values, remarks, names)


def _image_per_array(path: Path, arrays: Arrays, layout: Layout, remarks: Remarks) -> Part:
    """Such a file is like a folder: an image's class is the top group that it is in."""
    names = []
    for name, array in arrays.items():
        own = splits.of_path(name)
        if len(array.shape) not in (2, 3):
            remarks.leave_out("arrays that are not shaped like an image", name)
        elif layout.splits and own not in layout.splits:
            remarks.leave_out(splits.others(own), name)
        else:
            names.append(name)
    shared = os.path.commonpath(names)
    inside = [name.removeprefix(shared).lstrip("/") for name in names]
    groups = [name.partition("/")[0] if "/" in name else None for name in inside]
    return Part(
        name=str(path),
        rows=len(names),
        row_names=names,
        row_bytes=size_of(arrays[names[0]]),
        read=lambda start, end: [
            unpacked(arrays[name], as_stored=layout.as_stored)[:] for name in names[start:end]
        ],
        labels=labels_of_texts(groups) if layout.labels and len({*groups}) > 1 else None,
    )
