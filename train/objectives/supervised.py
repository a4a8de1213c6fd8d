"""A classifier: one linear layer, and cross-entropy."""

import torch
import torch.nn.functional as F
from torch import nn

from train.config import ModelConfig, TrainConfig


def head(config: ModelConfig, width: int, classes: int) -> nn.Module:
    layer = nn.Linear(width, classes)
    # Large first gradients would undo pretrained features.
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)
    return layer


def loss(
    outputs: torch.Tensor, labels: torch.Tensor, config: TrainConfig
) -> dict[str, torch.Tensor]:
    logits, truth = outputs.flatten(0, 1), labels[:, None].expand(outputs.shape[:2]).flatten()
    count = config.batch_size * outputs.shape[1]
    return {
        "loss": F.cross_entropy(logits, truth, reduction="sum") / count,
        "train_top1": (logits.argmax(1) == truth).sum() / count,
    }
