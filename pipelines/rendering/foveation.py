"""Foveated views: stacks of concentric windows around a point, each shrunk to the same size.

Stage one decodes an image into a pyramid, with a level for each window at which that window has
just the size of a view. Stage two cuts one turned square from each level. Backends carry both out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pipelines.config import ViewsConfig
from pipelines.reading.feed import Picked
from pipelines.reading.reader import Indices
from pipelines.rendering.views import Floats, statistics

DRAWS_PER_VIEW = 4
"""A view's random numbers are its x, its y, its angle, and whether the image is mirrored. Only the
first view's choice of mirroring is used."""

Warp = Callable[[NDArray[np.float32]], torch.Tensor]
"""A function that does stage two for one batch. It takes matrices shaped (level, image, 2, 3),
which map a view's pixels to the level's. It returns (image, size, size, 3 * levels), with values up
to 255."""


@dataclass(frozen=True)
class Gaze:
    """Where to look in each image of a batch. `Scene.look` explains the points and the angles."""

    mirrored: NDArray[np.bool_]
    points: Floats
    angles: Floats

    def matrices(self, config: ViewsConfig) -> NDArray[np.float32]:
        """Return the affine matrices, shaped (fixation, level, image, 2, 3)."""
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
        return np.moveaxis(np.array(levels, np.float32), 2, 0)

    def scene(self, config: ViewsConfig, picked: Picked, warp: Warp) -> "Scene":
        return Scene(
            config=config,
            indices=picked.indices,
            bad=picked.bad,
            mirrored=self.mirrored,
            planned=(self.points, self.angles),
            warp=warp,
        )


@dataclass(frozen=True, kw_only=True)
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
        matrices = gaze.matrices(self.config)
        views = torch.stack([self.warp(np.ascontiguousarray(each)) for each in matrices], dim=1)
        for channel, (mean, std) in enumerate(zip(*statistics(self.config), strict=True)):
            views[..., channel::3].sub_(mean).div_(std)
        return views.flatten(0, 1).permute(0, 3, 1, 2)


def pyramid_sides(config: ViewsConfig) -> list[int]:
    return [round(config.size * config.windows[0] / window) for window in config.windows]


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
