"""What the reader of each format gives, and what the readers share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pipelines.decoding.decoded import Values, check_bytes
from pipelines.decoding.images import BadImage, check_size
from pipelines.formats.conventions.axes import outer


class Scan(NamedTuple):
    images: int
    read: Callable[[int], Values]
    """It returns an image's true values as (height, width, bands), while the file is open."""

    left_out: Sequence[str] = ()
    """What the file is, or holds, that gives no image. Each is named in the plural."""

    is_medical: bool = False
    patient: str | None = None
    """The patient's id, which may be empty. It is None if the format has no such field."""


def count_of(shape: Sequence[int], axes: str) -> int:
    return math.prod(shape[at] for at in outer(axes))


def plane_of(array: Any, axes: str, number: int, order: Literal["C", "F"]) -> Values:
    """Read one image of an array that lies in a file. `order` is the one that it is stored in."""
    shape, counting = array.shape, outer(axes)
    check_size(shape[axes.index("y")], shape[axes.index("x")])
    check_bytes(4 * math.prod(shape) // count_of(shape, axes))
    places = np.unravel_index(number, [shape[at] for at in counting] or [1], order)
    where = dict(zip(counting, map(int, places), strict=False))
    values = np.asarray(array[tuple(where.get(at, slice(None)) for at in range(len(axes)))])
    if values.dtype.names:  # A colour pixel is a record.
        values = np.stack([values[name] for name in values.dtype.names[:3]], -1)
    inner = [letter for letter in axes if letter in "cyx"]
    values = np.moveaxis(values, [inner.index("y"), inner.index("x")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def scaled(stored: Values, slope: float, intercept: float) -> Values:
    if (slope, intercept) == (1, 0):
        return stored
    exact = np.promote_types(stored.dtype, np.float32)
    return np.asarray(stored * np.float64(slope) + intercept, exact)


def check_reaches(file: Any, end: int) -> None:
    file.seek(end - 1)
    if not file.read(1):
        raise BadImage("it is cut short")
