"""SwAV (Caron et al., 2020): share the batch out evenly among prototypes, and predict a large
view's assignment from every other view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge
from torch import Tensor, nn

from hpc.settings.values import Count, Whole
from train.encoders.layers import across_views, encode, evenness, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe


class Swav(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        prototypes: Annotated[int, Ge(2)] = 3000
        """How many prototypes there are."""

        frozen_steps: Whole = 313
        """The prototypes stay as they are for so many steps."""

        sinkhorn_temperature: Annotated[float, Ge(0.015)] = 0.05
        """The lower it is, the sharper the assignments are. exp(1 / it) must fit in fp32."""

        sinkhorn_iterations: Count = 3
        """How often the assignments are balanced."""

    view_counts = range(2, 1000)
    starts_as = "swav"
    against_collapse = "Lower method.sinkhorn_temperature, or raise method.frozen_steps."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = projector(recipe.model, self.width, last_bias=recipe.train.edition > 1)
        directions = torch.randn(self.config.prototypes, recipe.model.head_out)
        self.prototypes = nn.Parameter(F.normalize(directions, dim=1))

    def forward(self, batch: Batch) -> Outputs:
        features = torch.cat([encode(self.encoder, views) for views in batch.groups.values()], 1)
        projections = self.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return {"features": features, "projections": projections}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        scores = F.normalize(outputs["projections"], dim=-1) @ self.prototypes.T
        assignments = self.sinkhorn(scores[:, : self.recipe.views.per_image].detach(), step)
        losses = across_views(assignments, scores / self.recipe.train.temperature)
        return {"loss": step.mean(losses), "target_entropy": step.mean(evenness(assignments))}

    def sinkhorn(self, scores: Tensor, step: Step) -> Tensor:
        """Return soft assignments that use every prototype about equally over the global batch."""
        shares: Tensor = (scores / self.config.sinkhorn_temperature).exp()
        for _ in range(self.config.sinkhorn_iterations):
            shares /= step.average(shares)
            shares /= shares.sum(-1, keepdim=True)
        return shares

    def after_step(self, outputs: Outputs, step: Step) -> None:
        self.prototypes.copy_(F.normalize(self.prototypes, dim=1))

    def rates(self, step: Step) -> dict[str, float]:
        return {"prototypes": step.lr * (step.number >= self.config.frozen_steps)}
