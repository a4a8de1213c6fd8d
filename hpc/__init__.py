"""Recipes, run folders, Slurm and containers. Nothing here imports torch or DALI."""

import os
from typing import Any

__version__ = "0.1.0"


def load_encoder(run: str | os.PathLike[str], step: int | None = None) -> tuple[Any, Any]:
    """Return a run's encoder, in evaluation mode, and a function from a PIL image to its input."""
    from hpc import catalog

    encoder, preprocess = catalog.load("train.trained:load_encoder")(run, step)
    return encoder, preprocess
