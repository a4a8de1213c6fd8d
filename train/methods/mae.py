"""MAE (He et al., 2022): show a ViT a few patches, and rebuild the pixels of all the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpc.errors import SettingError
from hpc.settings.values import Count
from train.encoders import vit
from train.encoders.layers import flat
from train.methods.method import Batch, Method, Metrics, Outputs, Step, token_parameter
from train.settings.recipe import TrainingRecipe

EPSILON = 1e-6


class Mae(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        mask_ratio: float = 0.75
        """The share of the patches that the encoder does not see."""

        decoder_depth: Count = 8
        """The decoder's blocks."""

        decoder_width: Count = 512
        """The width of its tokens."""

        decoder_heads: Count = 16
        """Its attention heads."""

        normalize_patches: bool = True
        """Standardise each patch to be rebuilt by its own mean and variance."""

        def __post_init__(self) -> None:
            if self.decoder_width % self.decoder_heads:
                raise SettingError("decoder_heads", "must divide method.decoder_width.")

    view_counts = range(1, 2)
    multi_crop = False
    starts_as = "mae"
    against_collapse = "Lower optim.lr, or raise optim.warmup_epochs."
    positions: Tensor

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        config, transformer, width = self.config, self.transformer(), self.config.decoder_width
        self.patch_size, self.side = (
            transformer.embedding.stride[0],
            transformer.side(recipe.views.size),
        )
        patches = self.side**2
        self.seen = int(patches * (1 - config.mask_ratio))
        if not 0 < self.seen < patches:
            raise SettingError(
                "method.mask_ratio", f"must hide some of {patches} patches, not all."
            )
        self.to_decoder = vit.linear(transformer.width, width)
        self.mask_token = token_parameter(0.02 * torch.randn(width), recipe)
        self.register_buffer("positions", vit.sine_positions(self.side, width)[:, 1:])
        self.decoder = nn.Sequential(
            *(vit.Block(width, config.decoder_heads) for _ in range(config.decoder_depth)),
            nn.LayerNorm(width, vit.EPSILON),
            vit.linear(width, recipe.views.channels * self.patch_size**2),
        )

    def forward(self, batch: Batch) -> Outputs:
        transformer, views = self.transformer(), flat(batch.views)
        patches = transformer.placed(transformer.patches(views))
        order = batch.uniforms(patches.shape[1], 1).argsort(dim=1, stable=True)
        seen, hidden = order[:, : self.seen], order[:, self.seen :]
        tokens = transformer.run(patches.take_along_dim(seen, 1), seen[..., 0], self.side)

        # A transformer knows a token's place only by its position embedding, so the decoder can
        # take the patches in their shuffled order.
        prefix, known = self.to_decoder(tokens).split([tokens.shape[1] - self.seen, self.seen], 1)
        blanks = self.mask_token.expand(*hidden.shape[:2], -1)
        placed = torch.cat([known, blanks], 1) + self.positions.take_along_dim(order, 1)
        rebuilt = self.decoder(torch.cat([prefix, placed], 1))[:, -hidden.shape[1] :]

        pixels = F.unfold(views, self.patch_size, stride=self.patch_size).mT
        targets = pixels.take_along_dim(hidden, 1)
        if self.config.normalize_patches:
            variance, mean = torch.var_mean(targets, -1, keepdim=True)
            targets = (targets - mean) / (variance + EPSILON).sqrt()
        return {
            "features": transformer.pool(tokens)[:, None],
            "errors": (rebuilt - targets).square().mean((1, 2)),
        }

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        return {"loss": step.mean(outputs["errors"])}
