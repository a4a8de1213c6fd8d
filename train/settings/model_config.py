"""The recipe's model section, and the forms of a model's name. Nothing here imports torch."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from hpc.errors import SettingError, suggest
from hpc.settings.schema import NOT_A_KEY
from hpc.settings.values import Count, Shaped, Whole
from train.settings.libraries import (
    HUB_NAME,
    PLAIN_NAMES,
    Library,
    Release,
    hub_hint,
    library_of,
)

_ONLY_FOR = {
    "small_stem": "torchvision's ResNets",
    "pool": "the convnet and torchvision's ResNets",
    "drop_path": "vit, timm/NAME and hf/ORG/NAME",
}


class Pretrained(Shaped):
    pattern = r"(?i)pretrained|default|imagenet1k_\w+|timm/[^/]+|" + HUB_NAME
    in_words = "pretrained, IMAGENET1K_V2 and the like, timm/NAME, hf/ORG/NAME"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: str = "resnet50"
    """A torchvision classifier, `timm/NAME`, `hf/ORG/NAME`, your own `module:function`, `vit`, or
    `convnet`: four layers, small enough for a CPU."""

    weights: Literal["auto"] | Pretrained | Path | None = "auto"
    """The encoder's first weights: published ones, a checkpoint file, or a run folder. `auto` is
    the published ones for `hf/ORG/NAME` and `timm/NAME.TAG`, and otherwise random. Unset: random.
    """

    weights_part: str | None = None
    """Which encoder to take from a checkpoint that has several, such as `student`. Unset: the one
    that its method's authors evaluate."""

    drop_path: Annotated[float, Interval(ge=0, le=0.95)] = 0.0
    """How often a residual branch is left out for a view. In `vit` and timm's models, the rate
    rises to this from 0 in the first block."""

    small_stem: bool = False
    """Give a ResNet a 3x3 first layer with no stride and no pooling, for images near 32 pixels."""

    pool: bool = True
    """Average the last feature map of a ResNet or the convnet. Otherwise all of it is kept."""

    widths: tuple[int, ...] = (16, 32, 64, 64)
    """The convnet's channels, layer by layer."""

    strides: tuple[int, ...] = (2, 2, 1, 2)
    """The convnet's strides."""

    patch_size: Count = 16
    """The side of a patch of `vit`, in pixels."""

    vit_width: Count = 384
    """The width of its tokens."""

    vit_depth: Count = 12
    """Its blocks."""

    vit_heads: Count = 6
    """Its attention heads."""

    vit_positions: Literal["learned", "sine"] = "learned"
    """Its position embeddings. `sine` ones are fixed."""

    vit_layer_scale: float | None = None
    """Scale each residual branch by a learned vector, which starts at this value."""

    vit_pool: Literal["token", "mean"] = "token"
    """Whether its features are the class token, or the mean of the patches."""

    head_layers: Whole = 3
    """Linear layers in the projection head. With 0, SimCLR compares the features themselves."""

    head_norm: bool = True
    """Put batch norm between them. Otherwise they have biases."""

    head_width: Count | None = None
    """The width of the head's hidden layers. Unset: the encoder's."""

    head_out: Count = 128
    """The width of the projections that the loss compares."""

    release: Release | None = field(default=None, metadata=NOT_A_KEY, hash=False)
    """What the run has taken over from a released model."""

    def __post_init__(self) -> None:
        if self.vit_width % self.vit_heads:
            raise SettingError("vit_heads", "must divide model.vit_width.")
        if (plain := self.backbone.strip().lower()) in PLAIN_NAMES:
            object.__setattr__(self, "backbone", plain)
        elif not library_of(self.backbone) or re.fullmatch(r"[\w.]+", self.backbone):
            raise SettingError(
                "backbone",
                f'is "{self.backbone}", but must be a torchvision classifier, convnet, vit, '
                "timm/NAME, hf/ORG/NAME or module:function."
                + (hub_hint(self.backbone) or suggest(self.backbone, PLAIN_NAMES)),
            )
        for key, takers in _ONLY_FOR.items():
            if getattr(self, key) != getattr(ModelConfig, key) and not self.library.takes(key):
                raise SettingError(key, f"is only for {takers}.")
        if len(self.widths) != len(self.strides) or min(self.widths + self.strides, default=0) < 1:
            raise SettingError("widths", "and model.strides must be as many numbers, all above 0.")
        if self.weights_part and not isinstance(self.weights, Path):
            raise SettingError("weights_part", "is only for a file in model.weights.")
        if isinstance(self.weights, Pretrained):
            self._check_published(self.weights)

    def _check_published(self, weights: str) -> None:
        if re.fullmatch(HUB_NAME, weights) and library_of(weights) != self.library:
            raise SettingError("weights", f"is {weights}. Set model.backbone to that instead.")
        if "/" not in weights and not self.library.has_releases:
            raise SettingError("weights", f"is {weights}, but {self.backbone} has none.")

    @property
    def library(self) -> Library:
        library = library_of(self.backbone)
        assert library
        return library

    @property
    def first_weights(self) -> str | Path | None:
        """A path, or the full name of published weights: `hf/…`, `timm/…` or `resnet50.DEFAULT`."""
        if self.weights == "auto":
            return self.backbone if self.names_a_release else None
        if not isinstance(self.weights, Pretrained):
            return self.weights if isinstance(self.weights, Path) else None
        if "/" in self.weights + self.backbone:
            return str(self.weights) if "/" in self.weights else self.backbone
        version = "DEFAULT" if self.weights.lower() == "pretrained" else self.weights.upper()
        return f"{self.backbone}.{version}"

    @property
    def names_a_release(self) -> bool:
        return bool(re.fullmatch(self.library.names_a_release, self.backbone))
