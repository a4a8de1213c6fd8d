"""Barlow Twins (Zbontar et al., 2021): bring the correlation of two views' features to the identity
matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hpc.settings.values import NonNegative
from train.encoders.layers import each_view, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe

EPSILON = 1e-5


class Barlow(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        redundancy_weight: NonNegative = 0.0051
        """Weighs the squared correlations between different features."""

    view_counts = range(2, 3)
    multi_crop = False
    against_collapse = "Raise method.redundancy_weight."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = projector(recipe.model, self.width)

    def forward(self, batch: Batch) -> Outputs:
        features = each_view(self.encoder, batch.views)
        return {"features": features, "projections": each_view(self.head, features)}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        z = step.gather(outputs["projections"])
        z = (z - z.mean(0)) / (z.var(0, correction=0) + EPSILON).sqrt()
        correlations = z[:, 0].T @ z[:, 1] / step.batch_size
        diagonal = correlations.diagonal()
        invariance = (diagonal - 1).square().sum()
        redundancy = (correlations - diagonal.diag()).square().sum()
        return {
            "loss": step.part(invariance + self.config.redundancy_weight * redundancy),
            "invariance": step.part(invariance),
            "redundancy": step.part(redundancy),
        }
