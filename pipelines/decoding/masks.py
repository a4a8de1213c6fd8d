"""Decoding a label mask to a whole number for each pixel."""

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding import decoders, images, png
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.pixels import Pixels

Mask = NDArray[np.int64]

NO_CLASS = -1
FIRST_COLOR = 2**24
"""A colour that is no grey has this plus its 24 bits."""


def decode(content: Content, *, by_palette: bool) -> Mask:
    """With `by_palette`, a file that has a palette gives its indices, and not their colours."""
    if isinstance(content, BadImage):
        raise content
    if isinstance(content, bytes) and images.jpeg_components(content):
        raise BadImage("it is a JPEG, whose compression has changed its labels")
    if by_palette and (indices := palette_indices(content)) is not None:
        return indices
    found = decoders.decode(content, Pixels(dtype="uint16"))
    values = found.values[..., :-1] if found.has_alpha else found.values
    if found.is_array and values.ndim == 3 and len(values) in (1, 3) and values.shape[2] > 3:
        values = np.moveaxis(values, 0, -1)
    if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] not in (1, 3):
        raise BadImage(f"it is shaped {values.shape}, and a mask has one band or three colours")
    values = np.atleast_3d(values)
    if values.dtype == np.uint8 and found.nodata is None:  # Most masks need none of the checks.
        return _one_band(values.astype(np.int64))
    is_gap = (np.isnan(values) | (values < 0) | (values == found.nodata)).any(2)
    numbers = np.where(is_gap[..., None], 0, values)
    if (numbers % 1).any() or numbers.max() >= (256 if values.shape[2] == 3 else FIRST_COLOR):
        raise BadImage("it has fractions or huge values, which are no classes")
    return np.where(is_gap, NO_CLASS, _one_band(numbers.astype(np.int64)))


def palette_indices(content: Content) -> Mask | None:
    if not (isinstance(content, bytes) and content.startswith((png.START, b"GIF", b"BM"))):
        return None
    with images.opened(content) as image:
        return np.asarray(image).astype(np.int64) if image.mode == "P" else None


def name_of(value: int) -> str:
    return f"#{value - FIRST_COLOR:06x}" if value >= FIRST_COLOR else str(value)


def value_of(name: str) -> int:
    if not name.startswith("#"):
        return int(name)
    return int(_one_band(np.array([[[*bytes.fromhex(name[1:])]]], np.int64))[0, 0])


def _one_band(bands: Mask) -> Mask:
    """A grey has its level, whether the file has one band or three."""
    if bands.shape[2] == 1:
        return bands[..., 0]
    is_grey = (bands == bands[..., :1]).all(2)
    return np.where(is_grey, bands[..., 0], FIRST_COLOR + bands @ np.array([2**16, 2**8, 1]))
