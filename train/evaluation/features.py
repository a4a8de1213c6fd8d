"""The features of many images. The ranks share the work, and rank 0 gets each image's once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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
    # Whole batches are dealt out, so that an image has the same neighbours, and so the same
    # rounding, on any number of ranks.
    per_image = recipe.views.per_scored_image
    size = math.ceil(recipe.eval.batch_size / per_image)
    mine = indices[np.arange(len(indices)) // size % world.size == world.rank]
    batches = loader_for(recipe, source, world.device, world.threads).centered(mine, size)

    room = len(indices) if world.rank == 0 else 0
    _check_room(room, per_image * network.model.width * network.dtype.itemsize)
    rows = torch.empty(room, per_image * network.model.width, dtype=network.dtype)
    found, count = np.empty(room, np.int64), 0
    bad: dict[str, str] = {}
    for _ in range(math.ceil(len(indices) / (world.size * size))):
        heartbeat.beat("computing features")
        between_batches()
        own = rows[:0].numpy(), found[:0], dict[str, str]()
        if batch := next(batches, None):
            images = len(batch.indices)
            computed = network.features(batch.views, images).numpy() if images else own[0]
            own = computed, batch.indices, batch.bad
        if network.parallel.is_sharded and not len(own[1]):  # The others need this rank's weights.
            network.features(torch.zeros(1, *recipe.views.scored.shape), 1)
        for their_rows, their_indices, their_bad in world.to_rank_zero(own):
            at = slice(count, count := count + len(their_indices))
            rows[at], found[at] = torch.from_numpy(their_rows), their_indices
            bad |= their_bad
    return Features(rows[:count], found[:count], bad)


def _check_room(images: int, bytes_each: int) -> None:
    """Fail now if the features won't fit. The kernel would kill the job only hours later."""
    if images * bytes_each > (total := psutil.virtual_memory().total):
        raise InputError(
            f"the features of {images:,} images need {images * bytes_each / 1e9:,.0f} GB on rank "
            f"0's machine, which has {total / 1e9:,.0f}.\n"
            "To score, pass a smaller eval.bank_size. To embed, take fewer images at a time."
        )
