"""A few convolutions, small enough to train on a CPU."""

from itertools import pairwise

from torch import nn

from train.encoders.encoder import Encoder


class Adapter(Encoder):
    def build(self) -> nn.Module:
        layers: list[nn.Module] = []
        sizes = pairwise((self.views.channels, *self.config.widths))
        for (before, after), stride in zip(sizes, self.config.strides, strict=True):
            convolution = nn.Conv2d(before, after, 3, stride=stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        pool = nn.AdaptiveAvgPool2d(1) if self.config.pool else nn.Identity()
        return nn.Sequential(*layers, pool, nn.Flatten())

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        layers = ", ".join(repr(layer) for layer in self.module.children())
        layers = layers.replace("SharedBatchNorm", "BatchNorm2d")
        return ["from torch.nn import *", f"model = Sequential({layers})"]
