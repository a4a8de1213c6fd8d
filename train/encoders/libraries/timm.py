"""The models of timm."""

from typing import Any

import torch
from torch import nn

from hpc.errors import InputError, suggest
from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig


class Adapter(Encoder):
    def build(self) -> Any:
        import timm

        name, drop_path = self.config.backbone.removeprefix("timm/"), self.config.drop_path
        options: dict[str, Any] = {"in_chans": self.views.channels}
        options |= {"drop_path_rate": drop_path} if drop_path else {}
        try:
            published = timm.models.get_pretrained_cfg(name)
            if published and published.fixed_input_size:
                options["img_size"] = self.views.size
            network = timm.create_model(name, num_classes=0, **options)
        except (RuntimeError, TypeError) as error:
            hint = suggest(name, timm.list_models()) * (not timm.is_model(name))
            raise InputError(
                f"model.backbone is timm/{name}, but timm says: {error}.{hint}"
            ) from None
        self.options = options
        if published and isinstance(published.classifier, str):
            self.classifier = published.classifier
        return network

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        name = self.config.backbone.removeprefix("timm/")
        arguments = self._arguments(num_classes=head.out_features if head else 0)
        return ["import timm", f"model = timm.create_model({name!r}, {arguments})"]

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        vit = module
        if type(vit).__name__ != "VisionTransformer" or getattr(vit, "pos_embed", None) is None:
            return None
        if not isinstance(getattr(vit.patch_embed, "norm", None), nn.Identity):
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

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        import timm

        found = timm.models.get_pretrained_cfg(name.removeprefix("timm/"), allow_unregistered=False)
        return Release(backbone=config.backbone, mean=list(found.mean), std=list(found.std))

    @staticmethod
    def published(name: str) -> Any:
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True)
