"""LeJEPA (Balestriero and LeCun, 2025): make the views agree, and keep their projections
distributed like a standard Gaussian. It needs no teacher, and stops no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc.settings.values import Count, Share
from train.distributed.device import sent_to
from train.encoders.layers import encode, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe

KNOTS, LAST_KNOT = 17, 3.0


class Lejepa(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        sigreg_weight: Share = 0.05
        """SIGReg's share of the loss. SIGReg grows with `train.batch_size`."""

        directions: Count = 1024
        """Along how many random directions each step tests the distribution."""

    view_counts = range(2, 1000)
    against_collapse = "Raise method.sigreg_weight."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = projector(recipe.model, self.width)

    def forward(self, batch: Batch) -> Outputs:
        features = torch.cat([encode(self.encoder, views) for views in batch.groups.values()], 1)
        projections = self.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return {"features": features, "projections": projections}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        z, weight = outputs["projections"], self.config.sigreg_weight
        centres = z[:, : self.recipe.views.per_image].mean(1, keepdim=True)
        invariance = step.mean((z - centres).square())
        sigreg = step.part(self.sigreg(z, step))
        loss = weight * sigreg + (1 - weight) * invariance
        return {"loss": loss, "invariance": invariance, "sigreg": sigreg}

    def sigreg(self, z: Tensor, step: Step) -> Tensor:
        """The Epps-Pulley statistic: how far the batch's characteristic function is from a
        Gaussian's. This is its mean over the views and over random directions."""
        shape = (z.shape[2], self.config.directions)
        directions = torch.randn(shape, generator=step.generator, dtype=z.dtype)
        t = torch.linspace(0, LAST_KNOT, KNOTS, dtype=z.dtype, device=z.device)
        angles = (z @ F.normalize(sent_to(z.device, directions), dim=0))[..., None] * t
        gaussian = (-t.square() / 2).exp()
        real, imaginary = step.average(angles.cos()), step.average(angles.sin())
        errors = (real - gaussian).square() + imaginary.square()
        return 2 * step.batch_size * torch.trapezoid(errors * gaussian, t).mean()
