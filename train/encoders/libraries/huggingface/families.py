"""The architectures of transformers whose features are known, and the parts of their ViTs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from train.encoders.tokens import Layers, Transformer, class_token, of_kept


def _vit(model: Any) -> Transformer:
    """ViT, MAE, I-JEPA and DINOv2 differ only in the tokens that come before the patches."""
    embeddings = model.embeddings
    positions, registers = embeddings.position_embeddings, _part(embeddings, "register_tokens")
    prefix = positions[:, :0]
    if hasattr(embeddings, "cls_token"):
        prefix, positions = embeddings.cls_token + positions[:, :1], positions[:, 1:]
    dropout = [embeddings.dropout] if hasattr(embeddings, "dropout") else []
    blocks = model.layers if hasattr(model, "layers") else model.encoder.layer
    return Transformer(
        embedding=embeddings.patch_embeddings.projection,
        prefix=prefix if registers is None else torch.cat([prefix, registers], 1),
        positions=positions,
        layers=[*dropout, *blocks, model.layernorm],
        pool=_part(model, "pooler") or class_token,
        antialias=registers is not None,
        mask_token=_part(embeddings, "mask_token"),
    )


def _dinov3(model: Any) -> Transformer:
    embeddings, patch = model.embeddings, model.config.patch_size
    # These two have other names in earlier versions of transformers.
    rotary = _part(model, "rotary_emb") or model.rope_embeddings
    blocks = (_part(model, "model") or model).layer

    def layers(side: int, kept: Tensor | None) -> Layers:
        blank = rotary.inv_freq.new_empty(0, 0, side * patch, side * patch)
        waves = tuple(of_kept(each, kept) for each in rotary(blank))
        return [*(partial(block, position_embeddings=waves) for block in blocks), model.norm]

    patches = (model.config.image_size // patch) ** 2
    return Transformer(
        embedding=embeddings.patch_embeddings,
        prefix=torch.cat([embeddings.cls_token, embeddings.register_tokens], 1),
        positions=embeddings.cls_token.new_zeros(1, patches, model.config.hidden_size),
        layers=layers,
        pool=class_token,
        mask_token=embeddings.mask_token,
    )


def _siglip(model: Any) -> Transformer:
    tower = _part(model, "vision_model") or model
    positions = tower.embeddings.position_embedding.weight[None]
    blocks = [partial(block, attention_mask=None) for block in tower.encoder.layers]
    return Transformer(
        embedding=tower.embeddings.patch_embedding,
        prefix=positions[:, :0],
        positions=positions,
        layers=[*blocks, tower.post_layernorm],
        pool=_part(tower, "head") or class_token,
        antialias=False,
    )


def _clip(model: Any) -> Transformer:
    """It is like SigLIP, with a class token, and with a norm before the first block."""
    tower, parts = _part(model, "vision_model") or model, _siglip(model)
    assert not callable(parts.layers)
    return replace(
        parts,
        prefix=tower.embeddings.class_embedding + parts.positions[:, :1],
        positions=parts.positions[:, 1:],
        layers=[tower.pre_layrnorm, *parts.layers],
    )


def _part(module: Any, name: str) -> Any:
    return getattr(module, name, None)


class Family(NamedTuple):
    features: tuple[str, ...]
    """The values of `model.features` that it can give. The first is its makers' choice."""

    parts: Callable[[Any], Transformer] | None = None
    """For a ViT, its parts. Their `pool` gives the library's pooled output."""

    settings: Mapping[str, Any] = {}
    """Changes to its config, which turn off random draws that don't belong to one image."""


_NO_JITTER = dict.fromkeys(["pos_embed_shift", "pos_embed_jitter", "pos_embed_rescale"])

FAMILIES = {
    "vit": Family(("token", "mean", "pooled"), _vit),
    "vit_mae": Family(("token", "mean"), _vit, {"mask_ratio": 0.0}),
    "ijepa": Family(("mean",), _vit),
    "dinov2": Family(("token", "mean", "pooled"), _vit),
    "dinov2_with_registers": Family(("token", "mean", "pooled"), _vit),
    "dinov3_vit": Family(("token", "mean", "pooled"), _dinov3, _NO_JITTER),
    "clip_vision_model": Family(("token", "mean", "pooled"), _clip),
    "siglip_vision_model": Family(("pooled", "mean"), _siglip),
    "convnext": Family(("pooled", "mean")),
    "dinov3_convnext": Family(("pooled", "token")),
    "resnet": Family(("pooled", "mean")),
    "swin": Family(("pooled", "mean")),
}
"""By `model_type`."""

TWO_TOWERS = ("clip", "siglip")
"""The types whose image tower is the encoder."""
