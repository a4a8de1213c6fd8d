"""A plain vision transformer of any size. Its weights have timm's names, so timm loads them."""

import math
from collections import OrderedDict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpc.errors import InputError
from train.encoders.tokens import Layers, Transformer
from train.settings.model_config import ModelConfig

EPSILON, ROTARY_EPSILON = 1e-6, 1e-5
ROTARY_BASE = 100
"""The slowest rotation has a period of nearly so many half widths of a view, as in DINOv3."""


class Vit(nn.Module):
    reg_token: nn.Parameter | None
    pos_embed: nn.Parameter | None

    def __init__(self, config: ModelConfig, size: int, channels: int) -> None:
        super().__init__()
        self.shape = shape = config.vit
        width, patch, self.side = shape.width, shape.patch_size, size // shape.patch_size
        self.pools_patches = config.vit_pool == "mean"
        self.prefix = 1 + config.vit_registers
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        registers = 0.02 * torch.randn(1, config.vit_registers, width)
        self.reg_token = nn.Parameter(registers) if config.vit_registers else None
        # Beside registers, timm has no position for the class token.
        first = int(self.reg_token is not None)
        self.pos_embed = {
            "learned": nn.Parameter(0.02 * torch.randn(1, 1 + self.side**2 - first, width)),
            "sine": nn.Parameter(sine_positions(self.side, width)[:, first:], requires_grad=False),
            "rotary": None,
        }[config.vit_positions]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(channels, width, patch, patch)})
        rates = [config.drop_path * at / max(1, shape.depth - 1) for at in range(shape.depth)]
        rates = rates if config.drop_path_rises else [config.drop_path] * shape.depth
        options = {"swiglu": shape.mlp == "swiglu", "rotary": self.pos_embed is None}
        blocks = (Block(width, shape.heads, rate, shape.layer_scale, **options) for rate in rates)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, ROTARY_EPSILON if options["rotary"] else EPSILON)

    def forward(self, views: Tensor) -> Tensor:
        return self.parts().features(views)

    def parts(self) -> Transformer:
        prefix: Tensor = self.cls_token
        positions, patches = self.pos_embed, self.side**2
        if self.reg_token is not None:
            prefix = torch.cat([prefix, self.reg_token], 1)
        elif positions is not None:
            prefix = prefix + positions[:, :1]
        unplaced = prefix.new_zeros(()).expand(1, patches, self.shape.width)
        embedding: nn.Conv2d = self.patch_embed["proj"]  # type: ignore[assignment]
        return Transformer(
            embedding=embedding,
            prefix=prefix,
            positions=unplaced if positions is None else positions[:, -patches:],
            layers=self._layers,
            layers_for_pool=None if self.pools_patches else partial(self._layers, wanted=1),
            pool=self.pool,
        )

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.prefix :].mean(1) if self.pools_patches else tokens[:, 0]

    def _layers(self, side: int, kept: Tensor | None, wanted: int | None = None) -> Layers:
        angles = self._angles(side, kept) if self.pos_embed is None else None
        *blocks, last = (partial(block, angles=angles) for block in self.blocks)
        return [*blocks, partial(last, wanted=wanted) if wanted else last, self.norm]

    def _angles(self, side: int, kept: Tensor | None) -> Tensor:
        """A head's values turn in pairs: half with a patch's row, and half with its column."""
        count, like = self.shape.width // self.shape.heads // 4, self.cls_token
        places = 2 * (torch.stack(grid(side, like.device), -1).to(like.dtype) + 0.5) / side - 1
        periods = ROTARY_BASE ** (torch.arange(count, device=like.device, dtype=like.dtype) / count)
        angles = (2 * math.pi * places[..., None] / periods).flatten(1)
        angles = angles[None] if kept is None else F.embedding(kept, angles)
        return F.pad(angles, (0, 0, self.prefix, 0))[:, None]  # The prefix has no place.


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, drop_path: float = 0.0, layer_scale: float | None = None,
        *, swiglu: bool = False, rotary: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        epsilon = ROTARY_EPSILON if rotary else EPSILON
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, heads, bias=not rotary)
        self.norm2 = nn.LayerNorm(width, epsilon)
        hidden = swiglu_width(width) if swiglu else 4 * width
        first, activation = (2 * hidden, SwiGLU()) if swiglu else (hidden, nn.GELU())
        self.mlp = nn.Sequential(
            OrderedDict(fc1=linear(width, first), act=activation, fc2=linear(hidden, width))
        )
        # timm has other names for the layer scales of a rotary model.
        self.gamma_1, self.gamma_2 = (_scale(width, layer_scale if rotary else None) for _ in "12")
        self.ls1, self.ls2 = (LayerScale(width, None if rotary else layer_scale) for _ in "12")
        self.drop_path = DropPath(drop_path)

    def forward(
        self, tokens: Tensor, angles: Tensor | None = None, wanted: int | None = None
    ) -> Tensor:
        """With `wanted`, it returns only so many of the first tokens."""
        attended = _scaled(self.ls1(self.attn(self.norm1(tokens), angles, wanted)), self.gamma_1)
        mixed: Tensor = tokens[:, :wanted] + self.drop_path(attended)
        refined: Tensor = self.drop_path(
            _scaled(self.ls2(self.mlp(self.norm2(mixed))), self.gamma_2)
        )
        return mixed + refined


class LayerScale(nn.Module):
    def __init__(self, width: int, first: float | None) -> None:
        super().__init__()
        self.gamma = _scale(width, first)

    def forward(self, tokens: Tensor) -> Tensor:
        return _scaled(tokens, self.gamma)


def _scale(width: int, first: float | None) -> nn.Parameter | None:
    return nn.Parameter(torch.full([width], first)) if first else None


def _scaled(tokens: Tensor, scale: Tensor | None) -> Tensor:
    return tokens if scale is None else tokens * scale


class SwiGLU(nn.Module):
    def forward(self, packed: Tensor) -> Tensor:
        gate, values = packed.chunk(2, -1)
        return F.silu(gate) * values


def swiglu_width(width: int) -> int:
    """With two thirds of the usual width, it has as many weights as a plain MLP."""
    return math.ceil(8 * width // 3 / 8) * 8


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = linear(width, 3 * width, bias=bias)
        self.proj = linear(width, width)

    def forward(self, tokens: Tensor, angles: Tensor | None, wanted: int | None) -> Tensor:
        query, key, value = (
            self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        if angles is not None:
            query, key = (_turned(each, angles) for each in (query, key))
        attended = F.scaled_dot_product_attention(query[:, :, :wanted], key, value)
        mixed: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
        return mixed


def _turned(values: Tensor, angles: Tensor) -> Tensor:
    (x, y), cos, sin = values.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(values.dtype)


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


def linear(before: int, after: int, *, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(before, after, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
