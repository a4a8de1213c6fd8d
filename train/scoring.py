"""Scoring a frozen encoder. The ranks share the images, and each counts exactly once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpc import heartbeat
from pipelines.loader import Loader
from pipelines.plan import shuffled
from train import probes
from train.collectives import gather_rows, my_share
from train.data import Data
from train.learner import Network
from train.world import World


def score(
    network: Network, data: Data, world: World, between_batches: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Return the scores on every rank. All ranks call `between_batches` equally often."""
    assert data.val is not None
    recipe = data.recipe
    in_bank = np.sort(shuffled(recipe.run.seed, 0, len(data.train))[: recipe.eval.bank_size])
    batch_size = 2 * math.ceil(recipe.train.batch_size / world.size)  # as many views as a step

    def features(loader: Loader, indices: NDArray[np.int64]) -> torch.Tensor:
        batches = loader.centered(indices[my_share(len(indices))], batch_size)
        rows = [torch.empty(0, network.model.width, device=world.device)]
        for _ in range(math.ceil(len(indices) / (world.size * batch_size))):
            heartbeat.beat("computing features")
            between_batches()
            if (views := next(batches, None)) is not None:
                rows.append(network.run(network.model.encoder, views).float())
        return gather_rows(torch.cat(rows), len(indices))

    with network.frozen():
        bank = features(data.loader(data.train, world), in_bank)
        queries = features(data.loader(data.val, world), np.arange(len(data.val)))

    scores: dict[str, Any] = {}
    if world.rank == 0:
        labels = torch.as_tensor(data.train.labels[in_bank], device=world.device)
        truth = torch.as_tensor(data.val_labels(), device=world.device)
        for name, probe in (("knn_top1", probes.knn), ("linear_top1", probes.linear)):
            scores[name] = int((probe(bank, labels, queries) == truth).sum()) / len(truth)
    return world.from_rank_zero(scores | {"images": len(queries)})


def in_words(scores: dict[str, Any]) -> str:
    return f"kNN {scores['knn_top1']:.1%}, linear {scores['linear_top1']:.1%}"
