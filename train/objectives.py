"""The released interface of an objective: a module with a `head` and a `loss`.

Nothing of ours uses it. It is kept for users' programs, and `train.methods` has taken its place.
"""

import importlib
from collections.abc import Sequence
from typing import Protocol, cast

from torch import Tensor, nn

from train.config import ModelConfig, TrainConfig
from train.methods.method import Metrics, Outputs, Step, WithHead
from train.recipe import TrainingRecipe

__path__: list[str] = []  # It was a package, and `hpc.old_names` still serves its modules.


class Objective(Protocol):
    def head(self, config: ModelConfig, width: int, classes: int) -> nn.Module: ...

    def loss(self, outputs: Tensor, labels: Tensor, config: TrainConfig) -> dict[str, Tensor]: ...


def load(config: TrainConfig) -> Objective:
    return cast(Objective, importlib.import_module(f"train.methods.{config.objective}"))


class Model(WithHead):
    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = load(recipe.train).head(recipe.model, self.width, len(classes))
        self.classifies = recipe.train.supervised
        self.train()

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return cast(tuple[Tensor, Tensor], super().forward(views))

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        return load(self.recipe.train).loss(outputs["projections"], labels, self.recipe.train)
