"""Nearest neighbours in a small sample, which a login node's CPU can manage."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from hpc.process import heartbeat
from pipelines.loader import Loader
from pipelines.plan import shuffled
from train.encoders.network import Network
from train.recipe import TrainingRecipe

SAMPLE_VIEWS, BATCH_VIEWS = 512, 64
QUERIES, NEIGHBOURS = 6, 7


def find(network: Network, loader: Loader, recipe: TrainingRecipe) -> tuple[int, list[list[int]]]:
    """Return the size of the sample, and for a few images: that image, then those nearest to it."""
    per_image = recipe.views.per_scored_image
    sample = shuffled(recipe.run.seed, 0, len(loader.source))[: math.ceil(SAMPLE_VIEWS / per_image)]
    rows, kept = [], []
    for batch in loader.centered(sample, math.ceil(BATCH_VIEWS / per_image)):
        heartbeat.beat("writing the report", alone=True)
        if len(batch.indices):
            rows.append(network.features(batch.views, len(batch.indices)))
            kept.append(batch.indices)
    if not rows:
        return 0, []
    features, indices = F.normalize(torch.cat(rows)), np.concatenate(kept)
    similarity = (features[:QUERIES] @ features.T).fill_diagonal_(2)
    nearest = similarity.topk(min(1 + NEIGHBOURS, len(indices))).indices.numpy()
    return len(indices), indices[nearest].tolist()
