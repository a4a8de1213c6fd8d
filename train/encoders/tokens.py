"""Running a vision transformer token by token, whichever library it is from.

Methods need this to mask or drop patches, and to take crops of another size than the model's own.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The parts of a ViT. Tokens are shaped (views, tokens, width)."""

    embedding: nn.Conv2d
    prefix: Tensor
    """The class token and any registers, with their positions added."""

    positions: Tensor
    layers: Iterable[Callable[[Tensor], Tensor]]
    pool: Callable[[Tensor], Tensor]
    antialias: bool = True
    """How the model's own library resamples positions."""

    mask_token: Tensor | None = None

    def patches(self, views: Tensor) -> Tensor:
        patches: Tensor = self.embedding(views).flatten(2).mT
        return patches

    def placed(self, patches: Tensor) -> Tensor:
        """Add the position embeddings, resampled if the grid is not the model's own."""
        return patches + resampled(self.positions, patches.shape[1], antialias=self.antialias)

    def run(self, placed: Tensor) -> Tensor:
        """Return the final tokens for some or all patches. The prefix comes first."""
        tokens = torch.cat([self.prefix.expand(len(placed), -1, -1), placed], 1)
        for layer in self.layers:
            tokens = layer(tokens)
        return tokens


def resampled(positions: Tensor, count: int, *, antialias: bool) -> Tensor:
    """Resize the embeddings of a square grid, (1, patches, width), to `count` patches, bicubically.

    Done by matrices, it keeps fp64, and its gradient repeats bit for bit on a GPU.
    """
    old, new = math.isqrt(positions.shape[1]), math.isqrt(count)
    if old == new:
        return positions
    identity = torch.eye(old, dtype=positions.dtype, device=positions.device)[None, None]
    weights = F.interpolate(identity, (new, old), mode="bicubic", antialias=antialias)[0, 0]
    grid = positions.reshape(old, old, -1)
    return torch.einsum("ia,jb,abd->ijd", weights, weights, grid).reshape(1, count, -1)
