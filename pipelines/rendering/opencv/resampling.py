"""Antialiased resizing with PIL's arithmetic, done by faster means.

OpenCV's own resize would give other views: its bicubic kernel is sharper and does not antialias,
and it takes no box that lies between pixels.
"""

import math
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Weights = NDArray[np.float32]
Crop = tuple[Sequence[float], int]
"""A box as (top, left, bottom, right), and the side of the square that it is resized to."""

BAND_ROWS = 16
"""Output rows for each matrix product. More would multiply many zeros, and fewer cost calls."""

LONGEST_CACHED = 1024
"""The weights for a longer crop take much memory, and are seldom needed twice."""


class Kernel(NamedTuple):
    name: str
    """What cykooz-resizer calls it."""

    radius: int
    weight: Callable[[Weights], Weights]
    """Takes distances from 0 to the radius, where the weight is 0."""


BILINEAR = Kernel("bilinear", 1, lambda x: 1 - x)
BICUBIC = Kernel(
    "catmull_rom", 2,
    lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2),
)  # fmt: skip


class _Band(NamedTuple):
    """A few output rows, the input rows that they are made from, and the weights of those."""

    outputs: slice
    inputs: slice
    weights: Weights


Resize = Callable[[Pixels, Iterable[Crop], Kernel], Iterator[Pixels]]


def choose(first_edition: bool) -> Resize:
    """A stored run keeps its rounding, and cykooz-resizer has no wheel for Linux on ARM."""
    return by_products if first_edition or platform.machine() == "aarch64" else by_cykooz


def by_cykooz(pixels: Pixels, crops: Iterable[Crop], kernel: Kernel) -> Iterator[Pixels]:
    """Yield each crop of an RGB image as a read-only square.

    As in PIL, the kernel sees past the box's edge, the width is resized first, and both passes
    round to 8 bits. In a single call, the library would take the height first.
    """
    import cykooz_resizer as simd

    def resized(image: simd.ImageData, width: int, height: int, *box: float) -> simd.ImageData:
        options.crop_box = simd.CropBox(*box)  # left, top, width and height
        resizer.resize(image, out := simd.ImageData(width, height, rgb), options)
        return out

    options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType[kernel.name]))
    resizer, rgb = simd.Resizer(), simd.PixelType.U8x3
    whole = simd.ImageData(pixels.shape[1], len(pixels), rgb, pixels.tobytes())
    for (top, left, bottom, right), size in crops:
        first, rows = _reached(top, bottom, len(pixels), size, kernel)
        narrow = resized(whole, size, rows, left, first, right - left, rows)
        view = resized(narrow, size, size, 0, top - first, size, bottom - top)
        yield np.frombuffer(view.get_buffer(), np.uint8).reshape(size, size, 3)


def by_products(pixels: Pixels, crops: Iterable[Crop], kernel: Kernel) -> Iterator[Pixels]:
    """Do the same by matrix products, which take twice as long and round a few values otherwise."""
    for (top, left, bottom, right), size in crops:
        rows, down = _axis(top, bottom, pixels.shape[0], size, kernel)
        columns, across = _axis(left, right, pixels.shape[1], size, kernel)
        yield _mix_columns(_mix_columns(pixels[rows, columns], across, size), down, size)


def resize_values(
    values: NDArray[Any], box: Sequence[float], size: int, scale: Callable[[NDArray[Any]], Weights]
) -> Weights:
    """Resize a box of any number of channels, with no rounding. `scale` makes floats of a crop."""
    top, left, bottom, right = box
    rows, down = _axis(top, bottom, values.shape[0], size, BICUBIC)
    columns, across = _axis(left, right, values.shape[1], size, BICUBIC)
    view = scale(values[rows, columns])
    for bands in (down, across):
        lines = view.reshape(len(view), -1)
        mixed = np.concatenate([weights @ lines[inputs] for _, inputs, weights in bands])
        view = np.ascontiguousarray(mixed.reshape(size, *view.shape[1:]).swapaxes(0, 1))
    return view


def _mix_columns(pixels: Pixels, bands: Sequence[_Band], size: int) -> Pixels:
    """Resize the second axis, and return it as the first. Two calls so resize both."""
    rows = cv2.transpose(pixels).reshape(pixels.shape[1], -1)
    mixed = np.empty((size, rows.shape[1]), np.uint8)
    for outputs, inputs, weights in bands:
        band = weights @ rows[inputs].astype(np.float32)
        # This rounds and clamps to 8 bits in one pass.
        cv2.addWeighted(band, 1, band, 0, 0, dst=mixed[outputs], dtype=cv2.CV_8U)
    return mixed.reshape(size, -1, 3)


def _reached(start: float, end: float, length: int, size: int, kernel: Kernel) -> tuple[int, int]:
    """Return the first pixel of an axis that the kernel reaches, and how many it reaches."""
    reach = kernel.radius * max(1, (end - start) / size)
    first = max(0, math.floor(start - reach))
    return first, min(length, math.ceil(end + reach)) - first


def _axis(
    start: float, end: float, length: int, size: int, kernel: Kernel
) -> tuple[slice, list[_Band]]:
    """Return the part of an axis that the kernel reaches, and the bands that resize that part."""
    first, count = _reached(start, end, length, size, kernel)
    bands = _cached_bands if count <= LONGEST_CACHED else _bands
    return slice(first, first + count), bands(start - first, end - first, count, size, kernel)


def _bands(start: float, end: float, length: int, size: int, kernel: Kernel) -> list[_Band]:
    scale = (end - start) / size
    stretch = max(1, scale)
    centers = start + scale * (np.arange(size) + 0.5)
    firsts = np.maximum(0, centers - kernel.radius * stretch + 0.5).astype(int)
    taps = firsts + np.arange(math.ceil(2 * kernel.radius * stretch))[:, None]
    distances = np.abs((taps + (0.5 - centers)).astype(np.float32) / stretch)
    weights = kernel.weight(np.minimum(distances, kernel.radius)) * (taps < length)
    weights /= weights.sum(0)

    count = size if size <= 2 * BAND_ROWS else BAND_ROWS
    starts = firsts[::count]
    places = taps - starts.repeat(count)[:size]
    matrix = np.zeros((size, places.max() + 1), np.float32)
    matrix[np.arange(size), places] = weights
    bands = []
    for row, first in zip(range(0, size, count), starts.tolist(), strict=True):
        outputs, width = slice(row, row + count), min(matrix.shape[1], length - first)
        bands.append(_Band(outputs, slice(first, first + width), matrix[outputs, :width]))
    return bands


_cached_bands = lru_cache(maxsize=1024)(_bands)
