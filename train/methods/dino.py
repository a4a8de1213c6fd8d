"""DINO (Caron et al., 2021): match a slow teacher's centred and sharpened output for a large view
from every other view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from annotated_types import Ge
from torch import Tensor, nn

from hpc.settings.values import NonNegative, Positive, Share
from train.encoders.encoder import Start
from train.encoders.layers import (
    Teacher,
    TeacherConfig,
    across_views,
    encode,
    evenness,
    head_widths,
    mlp,
)
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe


class Dino(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config(TeacherConfig):
        prototypes: Annotated[int, Ge(2)] = 65_536
        """How many outputs the head has."""

        frozen_epochs: NonNegative = 1.0
        """The prototypes stay as they are for so long."""

        train_lengths: bool = False
        """Whether each prototype's length is trained. Otherwise it is 1."""

        teacher_temperature: Positive = 0.04
        """Sharpens the teacher's output. `train.temperature` is the student's."""

        first_teacher_temperature: Positive = 0.04
        """The teacher's temperature starts here."""

        temperature_epochs: Positive = 30.0
        """It takes so long to reach `teacher_temperature`."""

        centre_momentum: Share = 0.9
        """How much of itself the centre keeps at a step."""

    view_counts = range(2, 1000)
    evaluated = "teacher"
    starts_as: ClassVar[Start] = "dino"
    fused: ClassVar[tuple[str, ...]] = ("heads",)
    against_collapse = "Lower method.teacher_temperature, or raise method.momentum."
    centre: Tensor

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        has_lengths = self.config.train_lengths and recipe.train.edition > 1
        self.head = Head(recipe.model, self.width, self.config.prototypes, has_lengths=has_lengths)
        self.teacher = Teacher(self.encoder, self.head)
        self.register_buffer("centre", torch.zeros(self.config.prototypes))

    def forward(self, batch: Batch) -> Outputs:
        features = torch.cat([encode(self.encoder, views) for views in batch.groups.values()], 1)
        teachers_features = encode(self.teacher.encoder, batch.views)
        return {"features": features} | self.heads(features, teachers_features, batch.epoch)

    def heads(self, features: Tensor, teachers_features: Tensor, epoch: Tensor) -> Outputs:
        projections, taught = self.head.project(features), self.teacher.head(teachers_features)
        return {
            "projections": projections,
            "logits": self.head.logits(projections),
            "targets": self.targets(taught, self.centre, epoch),
            "taught": taught,
        }

    def targets(self, taught: Tensor, centre: Tensor, epoch: Tensor) -> Tensor:
        """Centring keeps one output from winning, and sharpening keeps all from being equal."""
        return ((taught - centre) / self.teacher_temperature(epoch)).softmax(-1)

    def teacher_temperature(self, epoch: Tensor) -> Tensor:
        first, last = self.config.first_teacher_temperature, self.config.teacher_temperature
        warmed = (epoch / self.config.temperature_epochs).clamp(max=1)
        temperature: Tensor = first + (last - first) * warmed
        return temperature

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        targets, logits = outputs["targets"].detach(), outputs["logits"]
        losses = across_views(targets, logits / self.recipe.train.temperature)
        return {"loss": step.mean(losses), "target_entropy": step.mean(evenness(targets))}

    def after_step(self, outputs: Outputs, step: Step) -> None:
        self.teacher.follow(step.cosine(self.config.momentum, self.config.final_momentum))
        self.centre.lerp_(step.average(outputs["taught"].mean(1)), 1 - self.config.centre_momentum)

    def rates(self, step: Step) -> dict[str, float]:
        parts = ["head.prototypes"] + ["head.lengths"] * (self.head.lengths is not None)
        return dict.fromkeys(parts, step.lr * (step.epoch >= self.config.frozen_epochs))


class Head(nn.Module):
    """Returns a projection's cosine with each prototype, times that prototype's length."""

    def __init__(
        self, config: ModelConfig, width: int, prototypes: int, *, has_lengths: bool
    ) -> None:
        super().__init__()
        self.mlp = mlp(head_widths(config, width), norm=config.head_norm, activation=nn.GELU)
        for layer in self.mlp:
            if isinstance(layer, nn.Linear) and not config.head_norm:
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.prototypes = nn.Linear(config.head_out, prototypes, bias=False).weight
        self.lengths = nn.Parameter(torch.ones(prototypes, 1)) if has_lengths else None

    def forward(self, features: Tensor) -> Tensor:
        return self.logits(self.project(features))

    def project(self, features: Tensor) -> Tensor:
        projections = self.mlp(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
        return F.normalize(projections, dim=-1)

    def logits(self, projections: Tensor) -> Tensor:
        return projections @ self.vectors().T

    def vectors(self) -> Tensor:
        """Return the prototypes at their lengths."""
        norms = torch.linalg.vector_norm(self.prototypes, dim=1, keepdim=True).clamp(min=1e-12)
        vectors: Tensor = self.prototypes * ((1 if self.lengths is None else self.lengths) / norms)
        return vectors
