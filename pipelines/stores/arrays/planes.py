"""Cutting an array into images, by what its axes mean."""

import math
from typing import Any

import numpy as np

from pipelines.formats.conventions.axes import outer
from pipelines.stores.arrays.part import Part


def planes_of(name: str, array: Any, axes: str) -> Part:
    """`array` has a `shape`, a `dtype` and `chunks`, and takes a slice for each of its axes.

    The images are in the order of the axes that count them, and have all their bands last.
    """
    counting = outer(axes)
    counts = [array.shape[at] for at in counting]
    plane = "yxc" if "c" in axes else "yx"
    inner = [at for letter in plane for at, own in enumerate(axes) if own == letter]
    lengths = list(zip(axes, array.shape, strict=True))
    shape = [math.prod(n for own, n in lengths if own == letter) for letter in plane]
    rows, length = math.prod(counts), array.chunks[counting[-1]] if counts and array.chunks else 1

    def read(start: int, end: int) -> Any:
        """One read takes the images that differ only along the last of the counting axes."""
        found: list[Any] = []
        while (row := start + len(found)) < end:
            where = [slice(None)] * len(axes)
            for at, place in zip(counting, np.unravel_index(row, counts), strict=True):
                where[at] = slice(int(place), int(place) + (end - row if at == counting[-1] else 1))
            found += list(array[tuple(where)].transpose(*counting, *inner).reshape(-1, *shape))
        return found

    runs = range(0, rows, counts[-1]) if length > 1 and rows else ()
    return Part(
        name=name,
        rows=rows,
        row_bytes=math.prod(shape) * array.dtype.itemsize,
        read=read,
        chunk_starts=[run + at for run in runs for at in range(0, counts[-1], length)],
    )
