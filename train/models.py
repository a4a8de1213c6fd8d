"""The encoder, which is what the user keeps, and the projection head, which only the loss sees."""

from itertools import pairwise

import torch
import torchvision
from torch import nn

from train.config import ModelConfig

CONVNET_WIDTHS = (16, 32, 64, 64)
CONVNET_STRIDES = (2, 2, 1, 2)


class Model(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.encoder, self.width = _convnet() if config.backbone == "convnet" else _resnet(config)
        self.head = _head(config, self.width)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        projections: torch.Tensor = self.head(self.encoder(views))
        return projections


def _resnet(config: ModelConfig) -> tuple[nn.Module, int]:
    """The parameters keep torchvision's names, so torchvision can load them."""
    resnet = torchvision.models.get_model(config.backbone, zero_init_residual=True)
    if config.small_stem:
        resnet.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        resnet.maxpool = nn.Identity()
    width, resnet.fc = resnet.fc.in_features, nn.Identity()
    return resnet, width


def _convnet() -> tuple[nn.Module, int]:
    layers: list[nn.Module] = []
    for (before, after), stride in zip(
        pairwise((3, *CONVNET_WIDTHS)), CONVNET_STRIDES, strict=True
    ):
        convolution = nn.Conv2d(before, after, kernel_size=3, stride=stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), CONVNET_WIDTHS[-1]


def _head(config: ModelConfig, width: int) -> nn.Module:
    hidden = [config.head_width or width] * (config.head_layers - 1)
    layers: list[nn.Module] = []
    for before, after in pairwise((width, *hidden, config.head_out)):
        layers += [nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
