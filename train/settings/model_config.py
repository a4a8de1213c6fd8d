"""The recipe's model section, and the forms of a model's name. Nothing here imports torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from hpc.errors import SettingError, suggest
from hpc.settings.values import Count, Shaped, UsersOwn, Whole
from train.settings import torchvision_names

HUB_NAME = r"hf/\w[\w.-]*/\w[\w.-]*"


class Pretrained(Shaped):
    pattern = r"(?i)pretrained|default|imagenet1k_\w+|timm/[^/]+|" + HUB_NAME
    in_words = "pretrained, IMAGENET1K_V2 and the like, timm/NAME, hf/ORG/NAME"


def hub_hint(name: str) -> str:
    return f" Did you mean hf/{name}?" if re.fullmatch(HUB_NAME, f"hf/{name}") else ""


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

    def __post_init__(self) -> None:
        if self.vit_width % self.vit_heads:
            raise SettingError("vit_heads", "must divide model.vit_width.")
        names = ["convnet", "vit", *torchvision_names.NAMES]
        if self.backbone.strip().lower() in names:
            object.__setattr__(self, "backbone", self.backbone.strip().lower())
        elif not re.fullmatch(rf"timm/[^/]+|{HUB_NAME}|{UsersOwn.pattern}", self.backbone):
            raise SettingError(
                "backbone",
                f'is "{self.backbone}", but must be a torchvision classifier, convnet, vit, '
                "timm/NAME, hf/ORG/NAME or module:function."
                + (hub_hint(self.backbone) or suggest(self.backbone, names)),
            )
        if self.small_stem and not self.is_resnet and self.backbone != "convnet":
            raise SettingError("small_stem", "is only for torchvision's ResNets.")
        if not self.pool and not self.is_resnet and self.backbone != "convnet":
            raise SettingError(
                "pool", "can be false only for the convnet and torchvision's ResNets."
            )
        if len(self.widths) != len(self.strides) or min(self.widths + self.strides, default=0) < 1:
            raise SettingError("widths", "and model.strides must be as many numbers, all above 0.")
        if self.drop_path and not (self.backbone == "vit" or "/" in self.backbone):
            raise SettingError("drop_path", "is only for vit, timm/NAME and hf/ORG/NAME.")
        if self.weights_part and not isinstance(self.weights, Path):
            raise SettingError("weights_part", "is only for a file in model.weights.")
        if isinstance(self.weights, Pretrained):
            self._check_published(self.weights)

    def _check_published(self, weights: str) -> None:
        if weights.startswith("hf/") and not self.backbone.startswith("hf/"):
            raise SettingError("weights", f"is {weights}. Set model.backbone to that instead.")
        if "/" not in weights + self.backbone and self.backbone not in torchvision_names.NAMES:
            raise SettingError("weights", f"is {weights}, but {self.backbone} has none.")

    @property
    def first_weights(self) -> str | Path | None:
        """A path, or the full name of published weights: `hf/…`, `timm/…` or `resnet50.DEFAULT`."""
        if self.weights == "auto":
            names_weights = re.fullmatch(rf"{HUB_NAME}|timm/.+\..+", self.backbone)
            return self.backbone if names_weights else None
        if not isinstance(self.weights, Pretrained):
            return self.weights if isinstance(self.weights, Path) else None
        if "/" in self.weights + self.backbone:
            return str(self.weights) if "/" in self.weights else self.backbone
        version = "DEFAULT" if self.weights.lower() == "pretrained" else self.weights.upper()
        return f"{self.backbone}.{version}"

    @property
    def is_resnet(self) -> bool:
        return self.backbone in torchvision_names.RESNETS
