"""VICReg (Bardes et al., 2022): make two views agree, keep each feature's variance, and
decorrelate the features."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from hpc.settings.values import NonNegative
from train.encoders.layers import each_view, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe

EPSILON = 1e-4


class Vicreg(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        invariance_weight: NonNegative = 25.0
        """Weighs the mean squared difference between the views."""

        variance_weight: NonNegative = 25.0
        """Weighs how far each feature's standard deviation is below 1."""

        covariance_weight: NonNegative = 1.0
        """Weighs the squared covariances between features."""

    view_counts = range(2, 3)
    multi_crop = False
    against_collapse = "Raise method.variance_weight and method.covariance_weight."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = projector(recipe.model, self.width)

    def forward(self, batch: Batch) -> Outputs:
        features = each_view(self.encoder, batch.views)
        return {"features": features, "projections": each_view(self.head, features)}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        z = step.gather(outputs["projections"]).transpose(0, 1)  # (views, images, width)
        centred = z - z.mean(1, keepdim=True)
        covariances = centred.mT @ centred / (step.batch_size - 1)
        variances = covariances.diagonal(dim1=1, dim2=2)
        terms = {
            "invariance": F.mse_loss(z[0], z[1]),
            "variance": F.relu(1 - (variances + EPSILON).sqrt()).mean(),
            "covariance": (covariances - variances.diag_embed()).square().sum() / z.shape[2],
        }
        terms["loss"] = (
            self.config.invariance_weight * terms["invariance"]
            + self.config.variance_weight * terms["variance"]
            + self.config.covariance_weight * terms["covariance"]
        )
        return {name: step.part(value) for name, value in terms.items()}
