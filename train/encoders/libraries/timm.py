"""The models of timm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpc.errors import InputError, suggest
from train.encoders.encoder import Encoder
from train.encoders.tokens import Layers, Transformer, of_kept
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig

_FOR_ANY_SIZE = {
    "vision_transformer": {"dynamic_img_size": True},
    "deit": {"dynamic_img_size": True},
    "eva": {"dynamic_img_size": True},
    "swin_transformer": {"strict_img_size": False},
    "swin_transformer_v2": {"strict_img_size": False},
}
"""By timm's module, the arguments with which a model of a fixed size takes other sizes too."""


class Adapter(Encoder):
    def build(self) -> Any:
        import timm

        name = self.config.backbone.removeprefix("timm/")
        try:
            published = timm.models.get_pretrained_cfg(name)
            self.options = self._options(name, bool(published and published.fixed_input_size))
            network = timm.create_model(name, num_classes=0, **self.options)
        except (RuntimeError, TypeError) as error:
            hint = suggest(name, timm.list_models()) * (not timm.is_model(name))
            raise InputError(
                f"model.backbone is timm/{name}, but timm says: {error}.{hint}"
            ) from None
        if published and isinstance(published.classifier, str):
            self.classifier = published.classifier
        # One SigLIP has patches of 14 pixels and a size of 384, which a dynamic model refuses.
        is_dynamic = "dynamic_img_size" in self.options
        self.has_a_margin = is_dynamic and self.size % network.patch_embed.patch_size[0] > 0
        if self.has_a_margin:
            network.patch_embed.img_size = None
        return network

    def _options(self, name: str, has_fixed_size: bool) -> dict[str, Any]:
        config, views, release = self.config, self.views, self.config.release
        options: dict[str, Any] = {"in_chans": views.channels}
        if config.drop_path:
            options["drop_path_rate"] = config.drop_path
        if has_fixed_size:
            for_any_size = _for_any_size(name)
            options["img_size"] = self.size if for_any_size else views.size
            if {each.size for each in (views.scored, *views.by_group().values())} != {self.size}:
                options |= for_any_size
        if name.startswith("vit_") and "_dinov3" in name and (not release or release.built_size):
            options["global_pool"] = "token"  # Its makers take that, and timm takes the mean.
        return options | (release.config if release else {})

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        name = self.config.backbone.removeprefix("timm/")
        arguments = self._arguments(num_classes=head.out_features if head else 0)
        lines = ["import timm", f"model = timm.create_model({name!r}, {arguments})"]
        return lines + ["model.patch_embed.img_size = None"] * self.has_a_margin

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        vit, kind = module, type(module).__name__
        is_rotary = kind == "Eva" and type(vit.rope).__name__ == "RotaryEmbeddingDinoV3"
        is_plain = kind == "VisionTransformer" and getattr(vit, "pos_embed", None) is not None
        if not (is_plain or is_rotary):
            return None
        if not isinstance(getattr(vit.patch_embed, "norm", None), nn.Identity):
            return None
        positions, placed = vit.pos_embed, 0 if vit.no_embed_class else vit.num_prefix_tokens
        if positions is None:
            shape = 1, placed + vit.patch_embed.num_patches, vit.embed_dim
            positions = vit.patch_embed.proj.weight.new_zeros(shape)
        special = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix = torch.cat([positions[:, :0], *special], 1)

        def layers(side: int, kept: Tensor | None) -> Layers:
            blocks = vit.blocks
            if is_rotary:
                waves = of_kept(vit.rope.get_embed(shape=(side, side)), kept)
                blocks = [partial(block, rope=waves) for block in blocks]
            return [vit.pos_drop, vit.norm_pre, *blocks, vit.norm]

        return Transformer(
            embedding=vit.patch_embed.proj,
            prefix=prefix + positions[:, :placed] if placed else prefix,
            positions=positions[:, placed:],
            layers=layers,
            pool=lambda tokens: vit.forward_head(tokens, pre_logits=True),
        )

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        import timm

        name = name.removeprefix("timm/")
        found = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
        size, is_rigid = found.input_size[-1], found.fixed_input_size and not _for_any_size(name)
        # timm builds some CLIPs with another activation than they were trained with, and says so.
        is_quick = "natively quickgelu" in str(found.notes).lower()
        return Release(
            backbone=config.backbone,
            mean=list(found.mean),
            std=list(found.std),
            size=None if is_rigid else size,  # A rigid model is built and scored at views.size.
            crop="whole" if found.crop_mode == "squash" else min(found.crop_pct, 1.0),
            built_size=size,
            config={"act_layer": "quick_gelu"} if is_quick else {},
        )

    @staticmethod
    def published(name: str) -> Any:
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True)


def _for_any_size(name: str) -> dict[str, bool]:
    import timm

    for module, options in _FOR_ANY_SIZE.items():
        if timm.models.is_model_in_modules(name, [module]):
            return options
    return {}
