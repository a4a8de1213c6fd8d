"""SimSiam (Chen and He, 2021): predict the other view's projection, which gets no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from hpc.settings.values import Count
from train.encoders.layers import each_view, mlp, projector
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe


class Simsiam(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        predictor_width: Count = 512
        """The predictor's hidden layer. A quarter of `model.head_out` works well."""

    view_counts = range(2, 3)
    multi_crop = False
    against_collapse = "Keep model.head_norm on, or lower optim.lr."

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        model, out = recipe.model, recipe.model.head_out
        self.head = projector(model, self.width)
        if model.head_norm:
            self.head.append(nn.BatchNorm1d(out, affine=False))
        widths = [out, self.config.predictor_width, out]
        self.predictor = mlp(widths, norm=model.head_norm, last_bias=recipe.train.edition > 1)

    def forward(self, batch: Batch) -> Outputs:
        features = each_view(self.encoder, batch.views)
        projections = each_view(self.head, features)
        predictions = each_view(self.predictor, projections)
        return {"features": features, "projections": projections, "predictions": predictions}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        other_views = outputs["projections"].detach().flip(1)
        return {
            "loss": -step.mean(F.cosine_similarity(outputs["predictions"], other_views, dim=-1))
        }

    def rates(self, step: Step) -> dict[str, float]:
        """The predictor has to keep up with the encoder, so its rate does not decay."""
        return {"predictor": step.peak_lr}
