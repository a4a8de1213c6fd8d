"""The ways to train an encoder, with one file for each. `method.py` says what a method is.

docs/guides/extending.md shows how to write your own, outside this package.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any

from hpc.errors import InputError
from hpc.state import user_code
from train.encoders.layers import Teacher, each_view, encode, mlp
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.config import METHODS
from train.settings.recipe import TrainingRecipe

__all__ = [
    "Batch", "Method", "Metrics", "Outputs", "Step", "Teacher", "build", "each_view",
    "encode", "mlp",
]  # fmt: skip


def build(recipe: TrainingRecipe, classes: Sequence[str] = ()) -> Method:
    """Return the recipe's method, with random weights, on the CPU."""
    name = recipe.train.objective
    kind = bundled(name) if name in METHODS else user_code.load("train.objective", name, recipe.run)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(
            f"train.objective is {name}, which is no subclass of train.methods.Method."
        )
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"train.objective is {name}, which must define {' and '.join(missing)}.")
    method = kind(recipe, classes).train()
    _ = method.scored_encoder  # Now is the time to find that it has no teacher.
    return method


def bundled(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name}:{name.capitalize()}")
