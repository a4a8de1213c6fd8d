"""The encoder, which is what the user keeps, and the head, which the objective puts on it."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from hpc.errors import InputError
from train import objectives
from train.encoders import backbones
from train.recipe import TrainingRecipe


class Model(nn.Module):
    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.classes = list(classes)
        self.backbone = backbones.build(recipe.model, recipe.views)
        self.encoder = self.backbone.encoder
        self.width = _width(self.encoder, recipe)
        self.head = objectives.load(recipe.train).head(recipe.model, self.width, len(classes))
        self._config = recipe.train
        if recipe.train.freeze_encoder:
            self.encoder.requires_grad_(False)
        self.train()

    def forward(self, views: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the head's outputs, and the features, detached."""
        features = self.encoder(views)
        return self.head(features), features.detach()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._config.freeze_encoder:
            self.encoder.eval()
        if self._config.batch_norm == "frozen":
            for layer in self.modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()
        return self

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                "the checkpoint's weights don't fit the recipe's model section."
            ) from None


def _width(encoder: nn.Module, recipe: TrainingRecipe) -> int:
    views, name = recipe.views, recipe.model.backbone
    shape = (views.channels, views.size, views.size)
    try:
        with torch.no_grad():
            features = encoder.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name} can't take views of {shape}: {cause}\nSee views.size.") from None
    if not isinstance(features, torch.Tensor) or features.ndim != 2:
        raise InputError(f"{name} must give one tensor, shaped (images, features).")
    return features.shape[1]
