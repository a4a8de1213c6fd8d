"""MoCo v3 (Chen et al., 2021): find the other view among a slow teacher's keys for the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpc.settings.values import Share
from train.encoders.layers import Teacher, TeacherConfig, each_view, mlp, projector
from train.encoders.libraries import transformer_in
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe


class Mocov3(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config(TeacherConfig):
        momentum: Share = 0.99

    view_counts = range(2, 3)
    multi_crop = False
    against_collapse = "Lower optim.lr, or raise method.momentum."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        model, out = recipe.model, recipe.model.head_out
        self.head = projector(model, self.width).append(nn.BatchNorm1d(out, affine=False))
        self.predictor = mlp([out, model.head_width or self.width, out], norm=model.head_norm)
        if transformer := transformer_in(self.encoder):
            self.predictor.append(nn.BatchNorm1d(out, affine=False))
            transformer.embedding.requires_grad_(False)  # Training it makes a ViT unstable.
        self.teacher = Teacher(self.encoder, self.head)

    def forward(self, batch: Batch) -> Outputs:
        features = each_view(self.encoder, batch.views)
        projections = each_view(self.head, features)
        return {
            "features": features,
            "projections": projections,
            "queries": each_view(self.predictor, projections),
            "keys": each_view(self.teacher.head, each_view(self.teacher.encoder, batch.views)),
        }

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        temperature = self.recipe.train.temperature
        queries = F.normalize(outputs["queries"], dim=-1)
        keys = step.gather(F.normalize(outputs["keys"].detach(), dim=-1)).flip(1)
        logits = torch.einsum("ivd,kvd->ikv", queries, keys) / temperature
        partners = step.places(logits.device)[:, None].expand(-1, 2)
        losses = 2 * temperature * F.cross_entropy(logits, partners, reduction="none")
        found = (logits.argmax(1) == partners).to(logits.dtype)
        return {"loss": step.mean(losses.sum(1)), "contrastive_top1": step.mean(found)}

    def after_step(self, outputs: Outputs, step: Step) -> None:
        self.teacher.follow(step.cosine(self.config.momentum, self.config.final_momentum))
