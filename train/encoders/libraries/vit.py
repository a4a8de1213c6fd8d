"""Our own ViT, whose weights have the names that timm gives them."""

from typing import Any

from torch import nn

from train.encoders import vit
from train.encoders.encoder import Encoder, Start
from train.encoders.tokens import Transformer
from train.encoders.vit import Vit


class Adapter(Encoder):
    classifier = "head"
    module: Vit

    def build(self) -> nn.Module:
        vit.check_patches(self.views.size, self.config.vit.patch_size, "views.size")
        return Vit(self.config, self.size, self.views.channels)

    def start_as(self, start: Start) -> None:
        """Otherwise the linear layers have Xavier's weights, and the tokens a deviation of 0.02."""
        network = self.module
        if start == "mae":
            nn.init.xavier_uniform_(network.parts().embedding.weight.flatten(1))
        for layer in network.blocks.modules():
            if start in ("dino", "dinov2") and isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
        for token in (network.cls_token, network.reg_token):
            if start == "dinov2" and token is not None:
                nn.init.normal_(token, std=1e-6)

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        """timm's class for a ViT with rotary positions is Eva."""
        config, shape = self.config, self.config.vit
        is_rotary, is_swiglu = config.vit_positions == "rotary", shape.mlp == "swiglu"
        options: dict[str, Any] = {
            "num_classes": head.out_features if head else 0,
            "img_size": self.size,
            "patch_size": shape.patch_size,
            "in_chans": self.views.channels,
            "embed_dim": shape.width,
            "depth": shape.depth,
            "num_heads": shape.heads,
            "global_pool": "avg" if config.vit_pool == "mean" else "token",
            "init_values": shape.layer_scale,
            "dynamic_img_size": True,
        }
        ratio = (vit.swiglu_width(shape.width) + 0.25) / shape.width  # timm rounds down.
        if is_rotary:
            options |= {"use_fc_norm": False, "num_reg_tokens": config.vit_registers}
            options |= {"use_abs_pos_emb": False, "use_rot_pos_emb": True, "qkv_bias": False}
            options |= {"rope_type": "dinov3", "rope_temperature": vit.ROTARY_BASE}
            options |= {"rope_rotate_half": True, "swiglu_mlp": is_swiglu}
            options |= {"mlp_ratio": ratio} if is_swiglu else {}
            arguments = f"{self._arguments(**options)}, norm_layer=torch.nn.LayerNorm"
            return ["import timm", "import torch", f"model = timm.models.Eva({arguments})"]
        options |= {"fc_norm": False, "reg_tokens": config.vit_registers}
        options |= {"no_embed_class": bool(config.vit_registers)}
        swiglu = f", mlp_ratio={2 * ratio}, mlp_layer=timm.layers.SwiGLUPacked, act_layer='silu'"
        arguments = self._arguments(**options) + swiglu * is_swiglu
        return ["import timm", f"model = timm.models.VisionTransformer({arguments})"]

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        return module.parts() if isinstance(module, Vit) else None
