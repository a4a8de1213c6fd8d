"""The values of one image, as its file has them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.images import BadImage

Values = NDArray[Any]

MAX_BYTES = 2**30
"""An image whose values take more counts as bad, and is never decoded."""


class Decoded(NamedTuple):
    values: Values
    """They are upright, and shaped (height, width, bands) unless they are a plain array."""

    is_array: bool = False
    has_alpha: bool = False
    """Whether the last band is the opacity."""

    nodata: float | None = None
    white: int | None = None
    """The highest value of the file's depth, if it declares one such as 12 bits."""

    remark: str | None = None
    """What a user should know about how it was read. It follows "N images"."""


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise BadImage(f"its values take over {MAX_BYTES:,} bytes")


def upright(values: Values, orientation: int) -> Values:
    """Apply an EXIF or TIFF orientation to (height, width, bands)."""
    turned = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    axes = [0] * (orientation in (3, 4, 7, 8)) + [1] * (orientation in (2, 3, 6, 7))
    return np.flip(turned, tuple(axes))


def is_a_mask(band: Values) -> bool:
    """Libraries mark any fourth band as alpha. A true one is mostly clear or opaque."""
    if band.dtype.kind != "u":
        return False
    opaque = band == np.iinfo(band.dtype).max
    return bool(opaque.any() and (opaque | (band == 0)).mean() > 0.5)
