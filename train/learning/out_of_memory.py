"""Turning a GPU's out-of-memory error into advice."""

import contextlib
import math
from collections.abc import Iterator

import torch

from hpc.errors import Problem
from train.settings.recipe import TrainingRecipe


@contextlib.contextmanager
def explained(
    recipe: TrainingRecipe, precision: torch.dtype, gpus: int, capacity: int
) -> Iterator[None]:
    """`capacity` is the memory of one GPU, in bytes."""
    try:
        yield
    except torch.OutOfMemoryError:
        batch_size = recipe.train.batch_size
        at_once = math.ceil(batch_size / recipe.train.chunks)
        # Each rank needs at least one image of every chunk.
        smaller = max(2, math.ceil(at_once / 2), math.ceil(batch_size / (batch_size // gpus)))
        advice = "Use a smaller model.backbone or views.size."
        if smaller < at_once:
            advice = f"Ask for more GPUs, or set train.chunk_size={smaller}."
        untried = ["train.recompute=true"] * (recipe.train.recompute is not True)
        untried += ["train.shard=all"] * (gpus > 1 and recipe.train.shard != "all")
        if untried:
            advice += f" First try {' '.join(untried)}, which leaves the result as it is."
        raise Problem(
            f"a batch of {at_once} in {precision} does not fit on {gpus} GPUs of "
            f"{capacity / 2**30:.0f} GiB.\n{advice}"
        ) from None
