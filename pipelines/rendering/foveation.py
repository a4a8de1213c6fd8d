"""Foveated views: stacks of concentric windows around a point, each shrunk to the same size.

Stage one decodes an image into a pyramid, with a level for each window at which that window has
just the size of a view. Stage two cuts one turned square from each level. Backends carry both out.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pipelines.config import ViewsConfig
from pipelines.reading.reader import Indices
from pipelines.rendering.interface import Matrices, Order, OrderShape, Warp
from pipelines.rendering.views import Floats, statistics

DRAWS_PER_VIEW = 4
"""A view's random numbers are its x, its y, its angle, and whether the image is mirrored. Only the
first view's choice of mirroring is used."""


@dataclass(frozen=True)
class Gaze:
    """Where to look in each image of a batch. `Scene.look` explains the points and the angles."""

    mirrored: NDArray[np.bool_]
    points: Floats
    angles: Floats

    def matrices(self, config: ViewsConfig) -> Matrices:
        """Return the affine matrices, shaped (image, fixation, level, 2, 3)."""
        cos, sin = np.cos(np.radians(self.angles)), np.sin(np.radians(self.angles))
        rotation = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], -2)
        size, windows = config.size, config.windows
        levels = []
        for window, side in zip(windows, pyramid_sides(config), strict=True):
            linear = rotation * window / windows[0] / size  # in shares of the image
            shift = self.points - linear @ [size / 2, size / 2]
            matrix = np.concatenate([linear, shift[..., None]], -1)
            matrix[self.mirrored, :, 0] = [0, 0, 1] - matrix[self.mirrored, :, 0]
            levels.append(side * matrix)
        return np.moveaxis(np.array(levels, np.float32), 0, 2)


@dataclass(frozen=True)
class Scene:
    """A batch of decoded images, to look at as often as you like."""

    config: ViewsConfig
    indices: Indices
    bad: dict[str, str]
    mirrored: NDArray[np.bool_]
    planned: tuple[Floats, Floats]
    """The points and angles that the recipe would look at."""

    warp: Warp

    def look(self, points: ArrayLike, angles: ArrayLike = 0.0) -> torch.Tensor:
        """Return a view for each point, laid out as `Batch.views`.

        `points` is (images, 2) or (images, fixations, 2): x and y, from 0 to 1, in the image as
        mirrored. `angles` turn the picture counter-clockwise about each, in degrees.
        """
        where, count = _array(points), len(self.indices)
        if where.ndim not in (2, 3) or (len(where), where.shape[-1]) != (count, 2):
            raise ValueError(
                f"points is {where.shape}, not ({count}, 2) or ({count}, fixations, 2)"
            )
        turns = np.broadcast_to(_array(angles), where.shape[:-1]).reshape(count, -1)
        gaze = Gaze(self.mirrored, where.reshape(count, -1, 2), turns)
        views = _looked(self.warp, gaze.matrices(self.config), *statistics(self.config))
        return views.flatten(0, 1).permute(0, 3, 1, 2)


def in_two_stages(
    pyramids: Callable[[Iterator[Order[Matrices]], OrderShape], Iterator[Warp]],
    orders: Iterator[Order[Matrices]],
    shape: OrderShape,
) -> Iterator[torch.Tensor]:
    """Render the fixations of each order from a backend's pyramids, which may work ahead."""
    waiting: deque[Matrices] = deque()

    def noted(order: Order[Matrices]) -> Order[Matrices]:
        waiting.append(order.views)
        return order

    for warp in pyramids(map(noted, orders), shape):
        yield _looked(warp, waiting.popleft(), shape.mean, shape.std)


def _looked(
    warp: Warp, matrices: Matrices, means: tuple[float, ...], stds: tuple[float, ...]
) -> torch.Tensor:
    """Do stage two for each fixation. Return (image, fixation, size, size, channel), normalised."""
    by_fixation = np.ascontiguousarray(np.moveaxis(matrices, 0, 2))
    views = torch.stack([warp(each) for each in by_fixation], dim=1)
    for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
        views[..., channel::3].sub_(mean).div_(std)
    return views


def pyramid_sides(config: ViewsConfig) -> tuple[int, ...]:
    return tuple(round(config.size * config.windows[0] / window) for window in config.windows)


def random_gaze(config: ViewsConfig, uniforms: Floats) -> Gaze:
    angles = config.max_angle * (2 * uniforms[..., 2] - 1)
    return Gaze(uniforms[:, 0, 3] < config.flip_probability, uniforms[..., :2], angles)


def fixed_gaze(config: ViewsConfig, images: int) -> Gaze:
    """Return the fixations for scoring: the centre, and then a ring around it."""
    ring = config.eval_fixations - 1
    around = 2 * np.pi * (np.arange(ring) + 0.5) / max(ring, 1)
    offsets = np.concatenate([[[0, 0]], 0.3 * np.stack([np.cos(around), np.sin(around)], -1)])
    points = np.tile(0.5 + offsets, (images, 1, 1))
    return Gaze(np.zeros(images, bool), points, np.zeros((images, ring + 1)))


def _array(values: ArrayLike) -> Floats:
    plain = values.detach().cpu().double() if isinstance(values, torch.Tensor) else values
    return np.asarray(plain, np.float64)
