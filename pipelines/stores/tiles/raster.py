"""An image that can be read a region at a time, from any level of its pyramid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipelines.decoding import conversion
from pipelines.decoding.decoded import Decoded, Values

MOST_PIXELS = 2**22
"""A region of a level that has more is read and shrunk in parts."""

NEARLY = 1.02
"""A level that is only so much coarser than wanted will do. Scanners' 20x vary that much."""


class Box(NamedTuple):
    """Its edges are shares of an image's height and width, so it fits any level, band or mask."""

    top: float
    left: float
    bottom: float
    right: float

    def along(self, axis: int, start: float, end: float) -> "Box":
        """Return the part between two shares of its height, for axis 0, or of its width."""
        edges, length = list(self), self[axis + 2] - self[axis]
        edges[axis::2] = self[axis] + start * length, self[axis] + end * length
        return Box(*edges)


class Level(NamedTuple):
    height: int
    width: int
    read: Callable[[slice, slice], Values]
    """It takes rows and columns, and returns (height, width, bands). Any thread may call it."""


@dataclass(frozen=True, kw_only=True)
class Raster:
    levels: Sequence[Level]
    """The finest comes first."""

    pixel: tuple[float, float] | None = None
    """The height and width of its finest pixels, in microns or the map's unit, if it declares them.
    """

    is_scene: bool = False
    """Whether it lies on a map. Then it has no background, but only gaps."""

    has_alpha: bool = False
    nodata: float | None = None
    remark: str | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.levels[0][:2]

    def values(self, box: Box, shape: tuple[int, int]) -> Values:
        """Return a region in this height and width, as a file of it would be decoded."""
        return self._resampled(box, shape, self._as_decoded, blends=True)

    def with_gaps(self, box: Box, shape: tuple[int, int], *, blends: bool = True) -> Values:
        """Return the same as floats, with NaN wherever there is no data, even in a photo."""
        return self._resampled(box, shape, self._as_floats, blends=blends)

    def _resampled(
        self, box: Box, shape: tuple[int, int], convert: Callable[[Values], Values], *, blends: bool
    ) -> Values:
        (height, width), least = shape, shape[1] / (box.right - box.left) / NEARLY
        level = next((x for x in reversed(self.levels) if x.width >= least), self.levels[0])
        rows = _span(box.top, box.bottom, level.height)
        columns = _span(box.left, box.right, level.width)
        pixels = (rows.stop - rows.start) * (columns.stop - columns.start)
        if pixels <= MOST_PIXELS or shape == (1, 1):
            return _resized(convert(level.read(rows, columns)), shape, blends=blends)
        axis = int(height < width)
        length, halves = shape[axis], []
        for start, end in ((0, length // 2), (length // 2, length)):
            half = box.along(axis, start / length, end / length)
            own = (height, end - start) if axis else (end - start, width)
            halves.append(self._resampled(half, own, convert, blends=blends))
        return np.concatenate(halves, axis)

    def _as_decoded(self, stored: Values) -> Values:
        return conversion.as_an_array(Decoded(stored, has_alpha=self.has_alpha, nodata=self.nodata))

    def _as_floats(self, stored: Values) -> Values:
        values = stored[..., : stored.shape[2] - self.has_alpha].astype(np.float32)
        values[np.abs(values) > conversion.HUGE] = np.nan
        if self.nodata is not None:
            values[(stored[..., : values.shape[2]] == self.nodata).all(2)] = np.nan
        if self.has_alpha:
            values[stored[..., -1] == 0] = np.nan
        return values


def _span(start: float, end: float, length: int) -> slice:
    """Return the nearest whole pixels. Their number depends only on the span's length."""
    count = min(length, max(1, round((end - start) * length)))
    first = min(max(0, round(start * length)), length - count)
    return slice(first, first + count)


def _resized(values: Values, shape: tuple[int, int], *, blends: bool) -> Values:
    import cv2

    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype == bool:
        values = values * np.uint8(255)
    if values.shape[:2] == shape:
        return np.ascontiguousarray(values)
    how = cv2.INTER_CUBIC if values.shape[1] < shape[1] else cv2.INTER_AREA
    how = how if blends else cv2.INTER_NEAREST_EXACT
    if values.dtype.name not in ("uint8", "uint16", "int16", "float32"):
        values = values.astype(np.float64)
    fours = np.split(values, range(4, values.shape[2], 4), axis=2)  # OpenCV takes no more bands.
    return np.dstack([cv2.resize(each, shape[::-1], interpolation=how) for each in fours])
