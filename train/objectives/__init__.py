"""The losses. An objective is a module of this package, named in `train.config.Objective`."""

import importlib
from typing import Protocol, cast

import torch
from torch import nn

from train.config import ModelConfig, TrainConfig


class Objective(Protocol):
    def head(self, config: ModelConfig, width: int, classes: int) -> nn.Module:
        """Return the layers that go on an encoder with `width` features."""

    def loss(
        self, outputs: torch.Tensor, labels: torch.Tensor, config: TrainConfig
    ) -> dict[str, torch.Tensor]:
        """Return "loss" and any other metric to log, each as this rank's part of a sum over ranks.

        `outputs` are the head's for this rank's images, shaped (images, views, width), in fp32 or
        fp64. `config.batch_size` counts the images of all ranks. An image that has no label
        has -1.
        """


def load(config: TrainConfig) -> Objective:
    return cast(Objective, importlib.import_module(f"{__name__}.{config.objective}"))
