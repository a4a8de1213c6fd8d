"""What features show without labels, in a small sample, which a login node's CPU can manage."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hpc.process import heartbeat
from pipelines.loader import Loader
from pipelines.plan import shuffled
from pipelines.reading.reader import Indices
from train.evaluation import health
from train.network import Network
from train.settings.recipe import TrainingRecipe

SAMPLE_VIEWS, BATCH_VIEWS = 512, 64
QUERIES, NEIGHBOURS = 6, 7
NEAR_DUPLICATE = 0.99
"""The least cosine of two near-duplicates, once the sample's mean is taken off the features."""


@dataclass(frozen=True)
class Sample:
    features: torch.Tensor
    indices: Indices

    def nearest(self) -> list[list[int]]:
        """Return for a few images: that image, then those nearest to it."""
        rows = F.normalize(self.features)
        similarity = (rows[:QUERIES] @ rows.T).fill_diagonal_(2)
        nearest = similarity.topk(min(1 + NEIGHBOURS, len(rows))).indices.numpy()
        return [own.tolist() for own in self.indices[nearest]]

    def effective_rank(self) -> float:
        values = torch.linalg.svdvals(F.normalize(self.features.double().nan_to_num()))
        return health.effective_rank(values)

    def near_duplicates(self) -> list[list[int]]:
        """Return the pairs, with the most alike first."""
        rows = F.normalize(self.features - self.features.mean(0))
        similarity = (rows @ rows.T).triu(1)
        pairs = (similarity >= NEAR_DUPLICATE).nonzero()
        order = similarity[pairs[:, 0], pairs[:, 1]].argsort(descending=True, stable=True)
        return [own.tolist() for own in self.indices[pairs[order].numpy()]]


def sampled(
    networks: dict[str, Network], loader: Loader, recipe: TrainingRecipe
) -> dict[str, Sample]:
    """Return each network's features of the same images, or nothing if all of those are bad."""
    per_image = recipe.views.per_scored_image
    chosen = shuffled(recipe.run.seed, 0, len(loader.source))[: math.ceil(SAMPLE_VIEWS / per_image)]
    rows: dict[str, list[torch.Tensor]] = defaultdict(list)
    kept = []
    for batch in loader.centered(chosen, math.ceil(BATCH_VIEWS / per_image)):
        heartbeat.beat("writing the report", alone=True)
        if len(batch.indices):
            for name, network in networks.items():
                rows[name].append(network.features(batch.views, len(batch.indices)))
            kept.append(batch.indices)
    return {name: Sample(torch.cat(own), np.concatenate(kept)) for name, own in rows.items()}
