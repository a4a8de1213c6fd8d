"""Holding an encoder's features near those that its first weights give."""

import copy
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from train.encoders.layers import encode


class Anchor(nn.Module):
    """A copy of the encoder that never changes."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(encoder).requires_grad_(False)

    def forward(self, views: Tensor, features: Tensor) -> Tensor:
        """Return how far each image's features have moved, as 1 minus their mean cosine."""
        count = min(views.shape[1], features.shape[1])  # The main views come first.
        first = encode(self.encoder, views[:, :count]).to(views.dtype)
        return 1 - F.cosine_similarity(features[:, :count].to(views.dtype), first, dim=2).mean(1)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)
