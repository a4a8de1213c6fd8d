"""BYOL (Grill et al., 2020): from one view, predict a slow teacher's projection of the other."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from train.encoders.layers import Teacher, TeacherConfig, each_view, mlp, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe


class Byol(Method):
    Config = TeacherConfig
    view_counts = range(2, 3)
    multi_crop = False
    against_collapse = "Keep model.head_norm on, raise method.momentum, or lower optim.lr."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        model = recipe.model
        self.head = projector(model, self.width)
        widths = [model.head_out, model.head_width or self.width, model.head_out]
        self.predictor = mlp(widths, norm=model.head_norm)
        self.teacher = Teacher(self.encoder, self.head)

    def forward(self, batch: Batch) -> Outputs:
        features = each_view(self.encoder, batch.views)
        projections = each_view(self.head, features)
        return {
            "features": features,
            "projections": projections,
            "predictions": each_view(self.predictor, projections),
            "targets": each_view(self.teacher.head, each_view(self.teacher.encoder, batch.views)),
        }

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        other_views = outputs["targets"].detach().flip(1)
        cosines = F.cosine_similarity(outputs["predictions"], other_views, dim=-1)
        return {"loss": step.mean((2 - 2 * cosines).sum(1))}

    def after_step(self, outputs: Outputs, step: Step) -> None:
        self.teacher.follow(step.cosine(self.config.momentum, self.config.final_momentum))
