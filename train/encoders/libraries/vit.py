"""Our own ViT, whose weights have the names that timm gives them."""

from typing import Any

from torch import nn

from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer
from train.encoders.vit import Vit, check_patches


class Adapter(Encoder):
    classifier = "head"

    def build(self) -> nn.Module:
        config, views = self.config, self.views
        check_patches(views.size, config.patch_size, "views.size")
        self.options = {
            "img_size": views.size,
            "patch_size": config.patch_size,
            "in_chans": views.channels,
            "embed_dim": config.vit_width,
            "depth": config.vit_depth,
            "num_heads": config.vit_heads,
            "global_pool": "avg" if config.vit_pool == "mean" else "token",
            "fc_norm": False,
            "init_values": config.vit_layer_scale,
        }
        return Vit(config, views.size, views.channels)

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        arguments = self._arguments(num_classes=head.out_features if head else 0)
        return ["import timm", f"model = timm.models.VisionTransformer({arguments})"]

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        if not isinstance(module, Vit):
            return None
        vit: Any = module
        return Transformer(
            embedding=vit.patch_embed["proj"],
            prefix=vit.cls_token + vit.pos_embed[:, :1],
            positions=vit.pos_embed[:, 1:],
            layers=[*vit.blocks, vit.norm],
            pool=vit.pool,
        )
