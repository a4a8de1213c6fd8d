"""How many GPUs a batch needs, for when it has not fitted."""

import contextlib
import math
from collections.abc import Iterator

import torch

from hpc.errors import Problem
from pipelines.config import ViewsConfig
from train.models import Model
from train.recipe import TrainingRecipe

HEADROOM = 0.8
"""The share of a GPU's memory left by its context, DALI, cuDNN and fragmentation."""

COPIES_OF_WEIGHTS = 4
"""The weights, their gradients, and up to two tensors of the optimiser's."""


@contextlib.contextmanager
def explained(
    recipe: TrainingRecipe, precision: torch.dtype, gpus: int, capacity: int
) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise Problem(_advice(recipe, precision, gpus, capacity)) from None


def _advice(recipe: TrainingRecipe, precision: torch.dtype, gpus: int, capacity: int) -> str:
    model = Model(recipe, ["a class"])
    fixed = COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in model.parameters())
    per_image = (
        recipe.views.per_image * activations_per_view(model, recipe.views) * precision.itemsize
    )
    images = int((capacity * HEADROOM - fixed) // per_image)
    batch_size = math.ceil(recipe.train.batch_size / recipe.train.chunks)
    problem = f"a batch of {batch_size} does not fit on {gpus} GPUs of {capacity / 2**30:.0f} GiB."
    if images < 1 or gpus >= batch_size:
        return f"{problem}\nUse a smaller model.backbone or views.size."
    needed = max(gpus + 1, math.ceil(batch_size / images))
    return (
        f"{problem}\nBy estimate it needs {needed} GPUs. Ask for more, or set "
        f"train.chunk_size={max(gpus, min(batch_size // 2, gpus * images))}."
    )


def activations_per_view(model: Model, config: ViewsConfig) -> int:
    """Count the values that a forward pass keeps for the backward pass, for each more view."""

    def kept(views: int) -> int:
        saved: dict[int, torch.Tensor] = {}

        def note(tensor: torch.Tensor) -> None:
            saved[tensor.data_ptr()] = tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            model(torch.zeros(views, config.channels, config.size, config.size))
        return sum(tensor.numel() for tensor in saved.values())

    return kept(3) - kept(2)
