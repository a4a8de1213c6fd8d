"""The features of many images. The ranks share the work, and rank 0 gets each image's once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import psutil
import torch

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.reading.reader import Indices
from pipelines.stores.interface import Source
from train.data.sets import loader_for
from train.distributed.world import World
from train.network import Network
from train.settings.recipe import TrainingRecipe

_T = TypeVar("_T")


@dataclass(frozen=True)
class Features:
    """Rank 0 gets the features. On the other ranks, every field is empty."""

    rows: torch.Tensor
    """A row for each image, on the CPU."""

    indices: Indices
    bad: dict[str, str]


def compute(
    network: Network, recipe: TrainingRecipe, source: Source, indices: Indices, world: World,
    between_batches: Callable[[], None] = lambda: None,
) -> Features:  # fmt: skip
    """All ranks call `between_batches` equally often, even one that gets no images."""
    width = recipe.views.per_scored_image * network.model.width
    room = len(indices) if world.rank == 0 else 0
    _check_room(room, width * network.dtype.itemsize)
    rows, count = torch.empty(room, width, dtype=network.dtype), 0
    walk = Walk(network, recipe, source, world, between_batches)
    for own in walk.over(indices, network.features, lambda features, _: features.numpy()):
        rows[count : (count := count + len(own))] = torch.from_numpy(own)
    return Features(rows[:count], np.array(walk.indices, np.int64), walk.bad)


@dataclass
class Walk:
    """One pass of all ranks over some of a source's images."""

    network: Network
    recipe: TrainingRecipe
    source: Source
    world: World
    between_batches: Callable[[], None]
    indices: list[int] = field(default_factory=list)
    bad: dict[str, str] = field(default_factory=dict)
    """Only rank 0 learns which images were done, and which were bad."""

    def over(
        self, indices: Indices, encode: Callable[[torch.Tensor, int], torch.Tensor],
        reduce: Callable[[torch.Tensor, Indices], _T],
    ) -> Iterator[_T]:  # fmt: skip
        """Each rank encodes and reduces its batches. Rank 0 gets the results in order."""
        # Whole batches are dealt out, so that an image has the same neighbours, and so the same
        # rounding, on any number of ranks.
        recipe, world = self.recipe, self.world
        size = math.ceil(recipe.eval.batch_size / recipe.views.per_scored_image)
        mine = indices[np.arange(len(indices)) // size % world.size == world.rank]
        batches = loader_for(recipe, self.source, world.device, world.threads).centered(mine, size)
        for _ in range(math.ceil(len(indices) / (world.size * size))):
            heartbeat.beat("computing features")
            self.between_batches()
            results, batch = [], next(batches, None)
            if batch and len(batch.indices):
                results.append(reduce(encode(batch.views, len(batch.indices)), batch.indices))
            elif self.network.parallel.is_sharded:  # The others need this rank's weights.
                encode(torch.zeros(1, *recipe.views.scored.shape), 1)
            own = (results, batch.indices, batch.bad) if batch else (results, indices[:0], {})
            for their_results, their_indices, their_bad in world.to_rank_zero(own):
                self.indices += their_indices.tolist()
                self.bad |= their_bad
                yield from their_results


def _check_room(images: int, bytes_each: int) -> None:
    """Fail now if the features won't fit. The kernel would kill the job only hours later."""
    if images * bytes_each > (total := psutil.virtual_memory().total):
        raise InputError(
            f"the features of {images:,} images need {images * bytes_each / 1e9:,.0f} GB on rank "
            f"0's machine, which has {total / 1e9:,.0f}.\n"
            "To score, pass a smaller eval.bank_size. To embed, take fewer images at a time."
        )
