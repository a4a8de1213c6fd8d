"""Which images are in a step's batch, and their random numbers: pure functions of (seed, step).

Nothing here has state, so any number of ranks sees the same batches, and a run resumes from its
step alone.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

PLAN_VERSION = 1
"""Stored in checkpoints. It changes whenever a seed would give other batches or views."""

_ORDER, _VIEWS = 0, 1  # separate streams of random numbers


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int
    images: int
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        """The images left over sit an epoch out: repeating some would make false negatives."""
        return self.images // self.batch_size

    def epoch(self, step: int) -> int:
        """Steps and epochs both count from 0 here."""
        return step // self.steps_per_epoch

    def batch(self, step: int) -> NDArray[np.int64]:
        """Return the indices of the images in a step's global batch."""
        start = step % self.steps_per_epoch * self.batch_size
        return shuffled(self.seed, self.epoch(step), self.images)[start : start + self.batch_size]

    def uniforms(
        self, step: int, indices: NDArray[np.int64], views: int, draws: int
    ) -> NDArray[np.float64]:
        """Return numbers in [0, 1), shaped (images, views, draws), for images of a step."""
        bits = _hash(
            self.seed,
            _VIEWS,
            self.epoch(step),
            indices[:, None, None],
            np.arange(views)[:, None],
            np.arange(draws),
        )
        return (bits >> np.uint64(11)) / 2.0**53


def share(count: int, rank: int, world_size: int) -> slice:
    """Return a global rank's part of `count` things. Parts differ in length by one at most."""
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


@lru_cache(maxsize=2)
def shuffled(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    # The hash is one-to-one in its last key, so there are no ties for a sort to break its own way.
    order = np.argsort(_hash(seed, _ORDER, epoch, np.arange(images)))
    order.flags.writeable = False
    return order


def _hash(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Mix integers, which broadcast together, with SplitMix64's constants.

    NumPy's generators would do, but they make no promise of the same numbers in the next release.
    """
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state
