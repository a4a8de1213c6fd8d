"""Running a vision transformer token by token, whichever library it is from.

Methods need this to mask or drop patches, and to take crops of another size than the model's own.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from train.encoders.vit import Vit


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


def transformer_in(encoder: Any) -> Transformer | None:
    """Return the parts of a plain ViT, or None for any other encoder."""
    if isinstance(encoder, Vit):
        return _ours(encoder)
    if type(encoder).__name__ == "VisionTransformer":
        return _torchvision(encoder) if hasattr(encoder, "conv_proj") else _timm(encoder)
    if getattr(encoder, "model_type", None) in ("vit", "dinov2", "dinov2_with_registers"):
        return _huggingface(encoder)
    return None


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


def _ours(vit: Any) -> Transformer:
    return Transformer(
        embedding=vit.patch_embed["proj"],
        prefix=vit.cls_token + vit.pos_embed[:, :1],
        positions=vit.pos_embed[:, 1:],
        layers=[*vit.blocks, vit.norm],
        pool=vit.pool,
    )


def _torchvision(vit: Any) -> Transformer:
    stack = vit.encoder
    return Transformer(
        embedding=vit.conv_proj,
        prefix=vit.class_token + stack.pos_embedding[:, :1],
        positions=stack.pos_embedding[:, 1:],
        layers=[stack.dropout, *stack.layers, stack.ln],
        pool=lambda tokens: tokens[:, 0],
    )


def _timm(vit: Any) -> Transformer | None:
    is_plain = isinstance(getattr(vit.patch_embed, "norm", None), nn.Identity)
    if not is_plain or getattr(vit, "pos_embed", None) is None:
        return None
    special = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
    prefix = torch.cat([vit.pos_embed[:, :0], *special], 1)
    placed = 0 if vit.no_embed_class else prefix.shape[1]
    return Transformer(
        embedding=vit.patch_embed.proj,
        prefix=prefix + vit.pos_embed[:, :placed] if placed else prefix,
        positions=vit.pos_embed[:, placed:],
        layers=[vit.pos_drop, vit.norm_pre, *vit.blocks, vit.norm],
        pool=lambda tokens: vit.forward_head(tokens, pre_logits=True),
    )


def _huggingface(encoder: Any) -> Transformer:
    model, embeddings = encoder.model, encoder.model.embeddings
    prefix = embeddings.cls_token + embeddings.position_embeddings[:, :1]
    registers = getattr(embeddings, "register_tokens", None)
    blocks = model.layers if hasattr(model, "layers") else model.encoder.layer
    return Transformer(
        embedding=embeddings.patch_embeddings.projection,
        prefix=prefix if registers is None else torch.cat([prefix, registers], 1),
        positions=embeddings.position_embeddings[:, 1:],
        layers=[embeddings.dropout, *blocks, model.layernorm],
        pool=lambda tokens: tokens[:, 0],
        antialias=registers is not None,
        mask_token=embeddings.mask_token,
    )
