"""One linear layer that predicts the labels: a class, yes or no, several tags, or numbers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from train.methods.method import Metrics, Outputs, Step, WithHead
from train.settings.config import TrainConfig
from train.settings.recipe import TrainingRecipe


class Supervised(WithHead):
    classifies = True
    weights: Tensor | None

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        self.head = nn.Linear(self.width, len(classes))
        # Large first gradients would undo pretrained features.
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        weights = recipe.train.targets.weights
        given = torch.tensor(weights, dtype=torch.float64) if weights else None
        self.register_buffer("weights", given, persistent=False)

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        return loss(outputs["projections"], labels, self.recipe.train, self.weights)


def loss(
    outputs: Tensor, labels: Tensor, config: TrainConfig, weights: Tensor | None = None
) -> Metrics:
    """`labels` holds each image's class, or else a row with a value for each output."""
    count = config.batch_size * outputs.shape[1]
    if config.targets.kind == "class":
        logits, truth = outputs.flatten(0, 1), labels[:, None].expand(outputs.shape[:2]).flatten()
        return {
            "loss": F.cross_entropy(logits, truth, weights, reduction="sum") / count,
            "train_top1": (logits.argmax(1) == truth).sum() / count,
        }
    truth = labels.reshape(len(labels), 1, -1).to(outputs.dtype).expand_as(outputs)
    if config.targets.kind == "regression":
        total = F.mse_loss(outputs, truth, reduction="sum")
    else:
        total = F.binary_cross_entropy_with_logits(
            outputs, truth, reduction="sum", pos_weight=weights
        )
    return {"loss": total / (count * outputs.shape[2])}
