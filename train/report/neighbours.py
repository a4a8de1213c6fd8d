"""What features show without labels, in a small sample, which a login node's CPU can manage."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hpc.process import heartbeat
from pipelines.loader import Loader
from pipelines.plan import shuffled
from pipelines.reading.reader import Indices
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
        return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())

    def near_duplicates(self) -> list[list[int]]:
        """Return the pairs, with the most alike first."""
        rows = F.normalize(self.features - self.features.mean(0))
        similarity = (rows @ rows.T).triu(1)
        pairs = (similarity >= NEAR_DUPLICATE).nonzero()
        order = similarity[pairs[:, 0], pairs[:, 1]].argsort(descending=True, stable=True)
        return [own.tolist() for own in self.indices[pairs[order].numpy()]]


def sampled(networks: list[Network], loader: Loader, recipe: TrainingRecipe) -> list[Sample]:
    """Return each network's features of the same images, or nothing if all of those are bad."""
    per_image = recipe.views.per_scored_image
    chosen = shuffled(recipe.run.seed, 0, len(loader.source))[: math.ceil(SAMPLE_VIEWS / per_image)]
    rows, kept = [], []
    for batch in loader.centered(chosen, math.ceil(BATCH_VIEWS / per_image)):
        heartbeat.beat("writing the report", alone=True)
        if len(batch.indices):
            rows.append([each.features(batch.views, len(batch.indices)) for each in networks])
            kept.append(batch.indices)
    return [Sample(torch.cat(own), np.concatenate(kept)) for own in zip(*rows, strict=True)]


def find(network: Network, loader: Loader, recipe: TrainingRecipe) -> tuple[int, list[list[int]]]:
    """Return the size of the sample, and its nearest neighbours."""
    found = sampled([network], loader, recipe)
    return (len(found[0].indices), found[0].nearest()) if found else (0, [])
