"""A plain vision transformer of any size. Its weights have timm's names, so timm loads them."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpc.errors import InputError
from train.settings.model_config import ModelConfig

EPSILON = 1e-6


class Vit(nn.Module):
    def __init__(self, config: ModelConfig, size: int, channels: int) -> None:
        super().__init__()
        width, patch, side = config.vit_width, config.patch_size, size // config.patch_size
        self.pools_patches = config.vit_pool == "mean"
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + side**2, width))
        if config.vit_positions == "sine":
            self.pos_embed = nn.Parameter(sine_positions(side, width), requires_grad=False)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(channels, width, patch, patch)})
        depth = config.vit_depth
        rates = [config.drop_path * number / max(1, depth - 1) for number in range(depth)]
        blocks = (Block(width, config.vit_heads, rate, config.vit_layer_scale) for rate in rates)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, EPSILON)

    def forward(self, views: Tensor) -> Tensor:
        patches = self.patch_embed["proj"](views).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(views), -1, -1), patches], 1)
        return self.pool(self.norm(self.blocks(tokens + self.pos_embed)))

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].mean(1) if self.pools_patches else tokens[:, 0]


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, drop_path: float = 0.0, layer_scale: float | None = None
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, EPSILON)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=_linear(width, 4 * width), act=nn.GELU(), fc2=_linear(4 * width, width))
        )
        self.ls1, self.ls2 = (
            LayerScale(width, layer_scale) if layer_scale else nn.Identity() for _ in range(2)
        )
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed: Tensor = tokens + self.drop_path(self.ls1(self.attn(self.norm1(tokens))))
        refined: Tensor = mixed + self.drop_path(self.ls2(self.mlp(self.norm2(mixed))))
        return refined


class LayerScale(nn.Module):
    def __init__(self, width: int, first: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full([width], first))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = _linear(width, 3 * width)
        self.proj = _linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        mixed: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
        return mixed


class DropPath(nn.Module):
    """Leaves out a whole residual branch for some of the views."""

    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, tokens: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return tokens
        return tokens * F.dropout(tokens.new_ones(len(tokens), 1, 1), self.drop_prob)


def check_patches(size: int, patch: int, key: str) -> None:
    if size % patch:
        raise InputError(f"{key} has a size of {size}, which patches of {patch} pixels don't fill.")


def sine_positions(side: int, width: int) -> Tensor:
    """Return fixed position embeddings for a class token, which has zeros, and a square grid."""
    frequencies = 10_000 ** -(torch.arange(width // 4) / (width // 4))
    rows, columns = (each.reshape(-1, 1) * frequencies for each in grid(side))
    waves = torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], 1)
    return F.pad(waves, (0, width % 4, 1, 0))[None]


def grid(side: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each patch."""
    numbers = torch.arange(side**2, device=device)
    return numbers // side, numbers % side


def _linear(before: int, after: int) -> nn.Linear:
    layer = nn.Linear(before, after)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
