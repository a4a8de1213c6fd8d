"""Running a vision transformer token by token, whichever library it is from.

Methods need this to mask or drop patches, and to take crops of another size than the model's own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layers = Sequence[Callable[[Tensor], Tensor]]


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The parts of a ViT. Tokens are shaped (views, tokens, width)."""

    embedding: nn.Conv2d
    prefix: Tensor
    """The class token and any registers, with their positions added."""

    positions: Tensor
    """Those of the model's own grid of patches. They are 0 if its positions are rotary."""

    layers: Layers | Callable[[int, Tensor | None], Layers]
    """With rotary positions, they depend on the grid's side and on which patches are `kept`."""

    pool: Callable[[Tensor], Tensor]
    antialias: bool = True
    aligns_corners: bool = False
    """How the model's own library resamples positions."""

    mask_token: Tensor | None = None

    layers_for_pool: Callable[[int, Tensor | None], Layers] | None = None
    """Cheaper layers, whose last block computes only the tokens that `pool` reads."""

    @property
    def width(self) -> int:
        return self.embedding.out_channels

    def side(self, size: int) -> int:
        """Return how many patches lie along one side of a view."""
        return size // self.embedding.stride[0]

    def patches(self, views: Tensor) -> Tensor:
        patches: Tensor = self.embedding(views).flatten(2).mT
        return patches

    def placed(self, patches: Tensor) -> Tensor:
        """Add the position embeddings, resampled if the grid is not the model's own."""
        how = {"antialias": self.antialias, "aligns_corners": self.aligns_corners}
        return patches + resampled(self.positions, patches.shape[1], **how)

    def run(self, placed: Tensor, kept: Tensor | None = None, side: int | None = None) -> Tensor:
        """Return the final tokens for some or all patches. The prefix comes first.

        If they are only some, `kept` has their numbers as (views, patches), in a grid of `side`.
        """
        side = side or math.isqrt(placed.shape[1])
        tokens = torch.cat([self.prefix.expand(len(placed), -1, -1), placed], 1)
        for layer in self.layers(side, kept) if callable(self.layers) else self.layers:
            tokens = layer(tokens)
        return tokens

    def features(self, views: Tensor) -> Tensor:
        return self.pool(self.run(self.placed(self.patches(views))))

    def features_alone(self, views: Tensor) -> Tensor:
        """Return the same as `features`, but spare the last block the patches where it can."""
        return replace(self, layers=self.layers_for_pool or self.layers).features(views)


def class_token(tokens: Tensor) -> Tensor:
    return tokens[:, 0]


def of_kept(waves: Tensor, kept: Tensor | None) -> Tensor:
    """Take the rotary waves of a grid, (patches, width), to those of each view's kept patches.

    These are shaped (views, 1, patches, width), since all attention heads share them.
    """
    return waves if kept is None else F.embedding(kept, waves)[:, None]


def resampled(
    positions: Tensor, count: int, *, antialias: bool, aligns_corners: bool = False
) -> Tensor:
    """Resize the embeddings of a square grid, (1, patches, width), to `count` patches, bicubically.

    Done by matrices, it keeps fp64, and its gradient repeats bit for bit on a GPU.
    """
    old, new = math.isqrt(positions.shape[1]), math.isqrt(count)
    if old == new:
        return positions
    identity = torch.eye(old, dtype=positions.dtype, device=positions.device)[None, None]
    weights = F.interpolate(
        identity, (new, old), mode="bicubic", antialias=antialias, align_corners=aligns_corners
    )[0, 0]
    grid = positions.reshape(old, old, -1)
    return torch.einsum("ia,jb,abd->ijd", weights, weights, grid).reshape(1, count, -1)
