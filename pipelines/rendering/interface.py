"""What the loader asks of a backend."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pipelines.decoding.images import Sample
from pipelines.pixels import PHOTOS, Pixels
from pipelines.rendering.views import MEAN, STD

Matrices = NDArray[np.float32]
"""Affine matrices, each of which maps a foveated view's pixels to those of a pyramid's level."""

Warp = Callable[[Matrices], torch.Tensor]
"""A function that cuts one fixation from each pyramid of a batch. It takes (level, image, 2, 3),
and returns (image, size, size, 3 * levels), with values up to 255."""

_Choices = TypeVar("_Choices")


@dataclass(frozen=True)
class Order(Generic[_Choices]):
    """One batch for a backend to render."""

    samples: list[Sample]
    views: _Choices
    """`Views` for crops. For foveated views, `Matrices` shaped (image, fixation, level, 2, 3).
    `Backend.pyramids` does not look at them."""


@dataclass(frozen=True, kw_only=True)
class OrderShape:
    """What all the batches of one loader have in common."""

    images: int
    """The largest number of images in one batch."""

    views: int
    size: int
    encoded: bool
    device: torch.device
    threads: int
    recolored: bool = False
    blurred: bool = False
    solarized: bool = False
    """Whether any view may be changed in that way. If none is, a backend can skip that stage."""

    further: tuple[tuple[int, int], ...] = ()
    """The number and the size of the views in each group after the main one."""

    levels: tuple[int, ...] = ()
    """The side of each level of an image's pyramid. Only foveated views have one."""

    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD
    pixels: Pixels = PHOTOS
    first_edition: bool = False
    """As in `Loader`."""

    @property
    def groups(self) -> tuple[tuple[int, int], ...]:
        return (self.views, self.size), *self.further

    @property
    def sizes(self) -> list[int]:
        """The side of each of an image's views."""
        return [size for count, size in self.groups for _ in range(count)]

    @property
    def row(self) -> tuple[int, ...]:
        """The shape of one image's views. With several groups, it is a list of all their pixels."""
        pixels = sum(size**2 for size in self.sizes)
        channels = 3 * len(self.levels) or self.pixels.count
        return (pixels, channels) if self.further else (self.views, self.size, self.size, channels)


class Backend(Protocol):
    """A module with these functions. It draws no random numbers, and may work batches ahead."""

    def render(self, orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[torch.Tensor]:
        """Yield each order's views as (images, *shape.row): normalised float32, or raw uint8."""

    def pyramids(self, orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[Warp]:
        """Do only the first stage of foveation, for a caller that chooses where to look."""

    def decodes(self, sample: Sample, device: torch.device) -> bool:
        """Return whether the backend can decode this file. PIL decodes those that it can't."""
