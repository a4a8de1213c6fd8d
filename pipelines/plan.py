"""Which images are in a step's batch, and their random numbers: pure functions of (seed, step).

Nothing here has state, so any number of ranks sees the same batches, and a run resumes from its
step alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

PLAN_VERSION = 1
"""Stored in checkpoints. It changes whenever a seed would give other batches or views."""

BLOCK_SIZE = 16
"""How many neighbouring images `data.shuffle: blocks` keeps together."""

STAND_INS = 100

_ORDER, _VIEWS, _WITHIN_BLOCKS, _STAND_INS, _MODEL, _LAST, _TILES = range(7)
"""The streams of random numbers."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int
    images: int
    batch_size: int
    block_size: int = 1
    """If this is above 1, images are shuffled in blocks of so many neighbours, for faster reads."""

    chunk_starts: tuple[int, ...] = ()
    lanes: int = 0
    """If this is above 0, each batch draws on so many chunks, each of which is read only once."""

    @property
    def steps_per_epoch(self) -> int:
        """An epoch drops its incomplete last batch, because padding would add false negatives."""
        return self.images // self.batch_size

    def epoch(self, step: int) -> int:
        """Steps and epochs both count from 0 here."""
        return step // self.steps_per_epoch

    def batch(self, step: int) -> NDArray[np.int64]:
        """Return the indices of the images in a step's global batch."""
        if self.lanes:
            return self._batch_of_chunks(step)
        if self.block_size > 1:
            return self._batch_of_blocks(step)
        start = step % self.steps_per_epoch * self.batch_size
        return shuffled(self.seed, self.epoch(step), self.images)[start : start + self.batch_size]

    def stand_ins(self, step: int, place: int) -> Iterator[int]:
        """Yield the images to try in place of a bad one. `place` is its position in the global
        batch.

        The first candidates have the same position in the epoch's other batches. None of those can
        be in this batch already, or be chosen for another position.
        """
        steps = self.steps_per_epoch
        draws = _hash(self.seed, _STAND_INS, step, place, np.arange(STAND_INS)).tolist()
        for attempt, draw in enumerate(draws):
            if attempt < steps - 1:
                other = (step + 1 + (draws[0] + attempt) % (steps - 1)) % steps
                yield int(self.batch(self.epoch(step) * steps + other)[place])
            else:
                yield draw % self.images

    def uniforms(
        self, step: int, indices: NDArray[np.int64], views: int, draws: int
    ) -> NDArray[np.float64]:
        """Return numbers in [0, 1), shaped (images, views, draws), for images of a step."""
        return self._uniforms(_VIEWS, step, indices, views, draws)

    def last_uniforms(
        self, step: int, indices: NDArray[np.int64], views: int, draws: int
    ) -> NDArray[np.float64]:
        """Return other such numbers, for the changes that follow rendering."""
        return self._uniforms(_LAST, step, indices, views, draws)

    def tile_uniforms(
        self, step: int, indices: NDArray[np.int64], draws: int
    ) -> NDArray[np.float64]:
        """Return others, shaped (images, draws), which say where each tile lies."""
        return self._uniforms(_TILES, step, indices, 1, draws)[:, 0]

    def _uniforms(
        self, stream: int, step: int, indices: NDArray[np.int64], views: int, draws: int
    ) -> NDArray[np.float64]:
        bits = _hash(
            self.seed,
            stream,
            self.epoch(step),
            indices[:, None, None],
            np.arange(views)[:, None],
            np.arange(draws),
        )
        return (bits >> np.uint64(11)) / 2.0**53

    def _batch_of_chunks(self, step: int) -> NDArray[np.int64]:
        """Divide the batch into lanes, each of which goes through its own run of shuffled chunks.

        A lane's positions are neighbours, so most chunks are read by only one rank.
        """
        steps, places = self.steps_per_epoch, np.arange(self.batch_size)
        edges = np.unique(np.arange(self.lanes + 1) * self.batch_size // self.lanes)
        lane = np.searchsorted(edges, places, "right") - 1
        first, width = edges[lane], np.diff(edges)[lane]
        at = first * steps + step % steps * width + places - first
        return np.asarray(self._chunk_order(self.epoch(step))[at])

    @cached_property
    def _chunk_order(self) -> Callable[[int], NDArray[np.int64]]:
        return lru_cache(2)(partial(shuffled_by_chunks, self.seed, self.images, self.chunk_starts))

    def _batch_of_blocks(self, step: int) -> NDArray[np.int64]:
        """Shuffle the blocks and the images within each, and cut that order into one run for each
        position in the batch.

        A block is then read by only one rank, and a batch is still as mixed as with a full shuffle.
        """
        length, epoch, steps = self.block_size, self.epoch(step), self.steps_per_epoch
        blocks = shuffled(self.seed, epoch, -(-self.images // length))
        places = np.arange(self.batch_size)
        stagger = places * (1 - steps) % length  # so that as many blocks begin at every step
        at = places * steps + (step + stagger) % steps
        lacking = -self.images % length  # from the last block
        at += lacking * (at >= (blocks.argmax() + 1) * length - lacking)
        members = blocks[at // length, None] * length + np.arange(length)
        keys = _hash(self.seed, _WITHIN_BLOCKS, epoch, members)
        mixed = np.lexsort((keys, members >= self.images))
        return members[places, mixed[places, at % length]]


def share(count: int, rank: int, world_size: int) -> slice:
    """Return a global rank's part of `count` things. Parts differ in length by one at most."""
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


def image_keys(seed: int, step: int, places: slice) -> NDArray[np.int64]:
    """Return 62 random bits for the images at these positions of a step's global batch. Masks and
    dropout are made from them."""
    bits = _hash(seed, _MODEL, step, np.arange(places.start, places.stop))
    return (bits >> np.uint64(2)).astype(np.int64)


@lru_cache(maxsize=2)
def shuffled(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    # The hash is one-to-one in its last key, so there are no ties for a sort to break its own way.
    keys = np.arange(images, dtype=np.uint64)
    for start in range(0, images, 2**16):  # in pieces, which keeps the temporaries small
        keys[start : start + 2**16] = _hash(seed, _ORDER, epoch, keys[start : start + 2**16])
    order = np.argsort(keys)
    order.flags.writeable = False
    return order


def shuffled_by_chunks(seed: int, images: int, starts: ArrayLike, epoch: int) -> NDArray[np.int64]:
    """Shuffle the chunks, and the images within each."""
    lengths = np.diff(np.asarray(starts), append=images)
    places = shuffled.__wrapped__(seed, epoch, len(lengths)).repeat(lengths)
    return np.lexsort((_hash(seed, _WITHIN_BLOCKS, epoch, np.arange(images)), places))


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
