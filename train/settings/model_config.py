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
    VITS,
    Library,
    Release,
    VitShape,
    hub_hint,
    library_of,
)

_SHAPE_KEYS = ("patch_size", "vit_width", "vit_depth", "vit_heads", "vit_layer_scale", "vit_mlp")
_ONLY_FOR = {
    "small_stem": "torchvision's ResNets",
    "pool": "the convnet and torchvision's ResNets",
    "drop_path": "vit, timm/NAME and hf/ORG/NAME",
    "features": "hf/ORG/NAME",
}


class Pretrained(Shaped):
    pattern = r"(?i)pretrained|default|imagenet1k_\w+|timm/[^/]+|" + HUB_NAME
    in_words = "pretrained, IMAGENET1K_V2 and the like, timm/NAME, hf/ORG/NAME"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: str = "resnet50"
    """A torchvision classifier, `timm/NAME`, `hf/ORG/NAME` or your own `module:function`. Our own
    ViT is `vit`, or `dinov2-small`, `-base`, `-large` or `-giant` in those shapes, with random
    weights. `convnet` has four layers, and is small enough for a CPU."""

    weights: Literal["auto"] | Pretrained | Path | None = "auto"
    """The encoder's first weights: published ones, a checkpoint file, or a run folder. `auto` is
    the published ones for `hf/ORG/NAME` and `timm/NAME.TAG`, and otherwise random. Unset: random.
    """

    weights_part: str | None = None
    """Which encoder to take from a checkpoint that has several, such as `student`. Unset: the one
    that its method's authors evaluate."""

    features: Literal["auto", "pooled", "token", "mean"] = "auto"
    """The features of `hf/ORG/NAME`: its pooled output, its class token, or the mean of its
    patches. `auto` is its makers' choice, and refuses an architecture where that is unknown."""

    drop_path: Annotated[float, Interval(ge=0, le=0.95)] = 0.0
    """How often a residual branch is left out for a view. In timm's models, the rate rises to this
    from 0 in the first block."""

    drop_path_rises: bool = True
    """Whether it rises so in our own ViT too. Otherwise every block has the same rate."""

    small_stem: bool = False
    """Give a ResNet a 3x3 first layer with no stride and no pooling, for images near 32 pixels."""

    pool: bool = True
    """Average the last feature map of a ResNet or the convnet. Otherwise all of it is kept."""

    widths: tuple[int, ...] = (16, 32, 64, 64)
    """The convnet's channels, layer by layer."""

    strides: tuple[int, ...] = (2, 2, 1, 2)
    """The convnet's strides."""

    patch_size: Count | None = None
    """The side of a patch of our own ViT, in pixels. Unset: as its name says, and 16 for `vit`."""

    vit_width: Count | None = None
    """The width of its tokens. For `vit`, it is 384."""

    vit_depth: Count | None = None
    """Its blocks. `vit` has 12."""

    vit_heads: Count | None = None
    """Its attention heads. `vit` has 6."""

    vit_layer_scale: float | None = None
    """A learned scale for each residual branch starts at this value. `vit` has none."""

    vit_mlp: Literal["gelu", "swiglu"] | None = None
    """The kind of its MLPs. Only `dinov2-giant` has `swiglu`."""

    vit_positions: Literal["learned", "sine", "rotary"] = "learned"
    """Its position embeddings. `sine` ones are fixed, and `rotary` ones are DINOv3's."""

    vit_registers: Whole = 0
    """How many register tokens it has beside the class token."""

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
        if (plain := self.backbone.strip().lower()) in PLAIN_NAMES:
            object.__setattr__(self, "backbone", plain)
        elif not library_of(self.backbone) or re.fullmatch(r"[\w.]+", self.backbone):
            raise SettingError(
                "backbone",
                f'is "{self.backbone}", but must be a torchvision classifier, convnet, vit, '
                "timm/NAME, hf/ORG/NAME or module:function."
                + (hub_hint(self.backbone) or suggest(self.backbone, PLAIN_NAMES)),
            )
        self._fill_in_the_vit()
        for key, takers in _ONLY_FOR.items():
            if getattr(self, key) != getattr(ModelConfig, key) and not self.library.takes(key):
                raise SettingError(key, f"is only for {takers}.")
        if len(self.widths) != len(self.strides) or min(self.widths + self.strides, default=0) < 1:
            raise SettingError("widths", "and model.strides must be as many numbers, all above 0.")
        if self.weights_part and not isinstance(self.weights, Path):
            raise SettingError("weights_part", "is only for a file in model.weights.")
        if isinstance(self.weights, Pretrained):
            self._check_published(self.weights)

    def _fill_in_the_vit(self) -> None:
        for key, value in zip(_SHAPE_KEYS, VITS.get(self.backbone, VITS["vit"]), strict=True):
            if getattr(self, key) is None:
                object.__setattr__(self, key, value)
        if self.vit.width % (self.vit.heads * (4 if self.vit_positions == "rotary" else 1)):
            more = ", and leave a multiple of 4" * (self.vit_positions == "rotary")
            raise SettingError("vit_heads", f"must divide model.vit_width{more}.")

    @property
    def vit(self) -> VitShape:
        return VitShape(*(getattr(self, key) for key in _SHAPE_KEYS))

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
