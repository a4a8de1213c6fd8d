"""Telling wild values, such as fill values and broken pixels, from those that a set really has."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipelines.decoding import conversion
from pipelines.decoding.decoded import Values
from pipelines.pixels import Pairs

REACH = 10
"""An image's values may always lie so many times the range below black or above white."""

FAR = 100
"""A value is a stray if it lies so many times the usual range beyond that range."""

STRAY_SHARE = 0.01
"""The usual range holds every value of all but this share of the images, and one more."""

USUAL_FILLS, LEAST_HUGE_FILL = (-32768, -32767, -9999, -999), 1e9


@dataclass(frozen=True)
class Sampled:
    values: list[Values]
    """Some of each image's values, as (channels, values)."""

    extremes: list[Values]
    """The lowest and the highest of all of each image's values, as (2, channels)."""

    @cached_property
    def usual(self) -> tuple[Values, Values]:
        """Each channel's usual range. It is NaN where most images are blank or have no data."""
        few = min(1 + int(STRAY_SHARE * len(self.values)), (len(self.values) - 1) // 2)
        lows, highs = np.stack(self.extremes, 1)
        low, high = np.sort(lows, 0)[few], -np.sort(-highs, 0)[few]
        return np.where(low < high, low, np.nan), np.where(low < high, high, np.nan)

    def fill_value(self) -> float | None:
        """Return a conventional fill value, if many images have it and it is far from the rest."""
        for value in np.concatenate(self.usual).tolist():
            if value in USUAL_FILLS or abs(value) >= LEAST_HUGE_FILL:
                every = np.hstack(self.values)
                low, high = conversion.range_of(every[every != value])
                if max(low - value, value - high) > REACH * (high - low):
                    return float(value)
        return None

    def without_strays(self) -> list[Values]:
        """One image of the sample can have more values than a percentile leaves out."""
        least, most = (each[:, None] for each in _around(*self.usual, FAR))
        return [np.where((own < least) | (own > most), np.nan, own) for own in self.values]

    def limits(self, ranges: Pairs, reach: float = REACH) -> Pairs:
        """In sparse images, all that there is to see may lie far above the measured white."""
        limits = np.array(limits_around(ranges, reach)).T
        if self.values:
            least, most = _around(*self.usual, 1)
            limits = np.array([np.fmin(limits[0], least), np.fmax(limits[1], most)])
        return tuple(map(tuple, limits.T.tolist()))

    def limits_of_rows(self) -> Pairs:
        """A channel that is constant in the sample may still vary as much as all together."""
        values = np.hstack(self.without_strays())
        ranges = [conversion.range_of(channel) for channel in values]
        whole = min(low for low, _ in ranges), max(high for _, high in ranges)
        varies = np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1)
        own = tuple(each if varies[at] else whole for at, each in enumerate(ranges))
        return self.limits(own, FAR)


def limits_around(ranges: Pairs, reach: float = REACH) -> Pairs:
    return tuple((low - reach * (high - low), high + reach * (high - low)) for low, high in ranges)


def _around(low: Values, high: Values, reach: float) -> tuple[Values, Values]:
    return low - reach * (high - low), high + reach * (high - low)
