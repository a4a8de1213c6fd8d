"""A classifier: one linear layer, and cross-entropy."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from train.config import ModelConfig, TrainConfig
from train.methods.method import Metrics, Outputs, Step, WithHead
from train.recipe import TrainingRecipe


class Supervised(WithHead):
    classifies = True

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = head(recipe.model, self.width, len(classes))

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        return loss(outputs["projections"], labels, self.recipe.train)


def head(config: ModelConfig, width: int, classes: int) -> nn.Module:
    layer = nn.Linear(width, classes)
    # Large first gradients would undo pretrained features.
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)
    return layer


def loss(outputs: Tensor, labels: Tensor, config: TrainConfig) -> Metrics:
    logits, truth = outputs.flatten(0, 1), labels[:, None].expand(outputs.shape[:2]).flatten()
    count = config.batch_size * outputs.shape[1]
    return {
        "loss": F.cross_entropy(logits, truth, reduction="sum") / count,
        "train_top1": (logits.argmax(1) == truth).sum() / count,
    }
