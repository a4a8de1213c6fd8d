"""The libraries that a model can come from, and what its name tells before torch is imported."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from hpc.settings.values import UsersOwn
from train.settings import torchvision_names

HUB_NAME = r"hf/\w[\w.-]*/\w[\w.-]*"


class Library(NamedTuple):
    adapter: str
    """A module of `train.encoders.libraries`."""

    names: str
    """A pattern for the names of its models, and of their published weights."""

    keys: str = ""
    """The keys of the model section that only some libraries take, and this one does."""

    package: str | None = None
    """What must be installed for it, beside torch and torchvision."""

    has_releases: bool = False
    names_a_release: str = "(?!)"
    """A pattern for the names that mean a model together with its published weights."""

    has_a_config: bool = False
    """Whether a model can't be built from its name alone."""

    def takes(self, key: str) -> bool:
        return key in self.keys.split()


def _any_of(names: list[str]) -> str:
    return rf"({'|'.join(names)})(\.[A-Z0-9_]+)?"


class VitShape(NamedTuple):
    patch_size: int
    width: int
    depth: int
    heads: int
    layer_scale: float | None = None
    mlp: str = "gelu"


VITS = {
    "vit": VitShape(16, 384, 12, 6),
    "dinov2-small": VitShape(14, 384, 12, 6, 1e-5),
    "dinov2-base": VitShape(14, 768, 12, 12, 1e-5),
    "dinov2-large": VitShape(14, 1024, 24, 16, 1e-5),
    "dinov2-giant": VitShape(14, 1536, 40, 24, 1e-5, "swiglu"),
}
"""The names of our own ViT, each with the values for the keys that are left unset."""

VIT_KEYS = (
    "patch_size vit_width vit_depth vit_heads vit_layer_scale vit_mlp vit_positions vit_registers "
    "vit_pool drop_path_rises"
)
LIBRARIES = (
    Library("convnet", "convnet", "widths strides pool small_stem"),
    Library("vit", "|".join(VITS), f"{VIT_KEYS} drop_path"),
    Library("resnet", _any_of(torchvision_names.RESNETS), "pool small_stem", has_releases=True),
    Library("torchvision", _any_of(torchvision_names.NAMES), has_releases=True),
    Library("timm", r"timm/[^/]+", "drop_path", "timm", True, r"timm/.+\..+"),
    Library("huggingface", HUB_NAME, "drop_path features", "transformers", True, HUB_NAME, True),
    Library("own", UsersOwn.pattern),
)
"""The first whose pattern fits a name is its library."""

PLAIN_NAMES = ("convnet", *VITS, *torchvision_names.NAMES)


def library_of(name: object) -> Library | None:
    return next((each for each in LIBRARIES if re.fullmatch(each.names, str(name))), None)


def hub_hint(name: str) -> str:
    return f" Did you mean hf/{name}?" if re.fullmatch(HUB_NAME, f"hf/{name}") else ""


@dataclass(frozen=True, kw_only=True)
class Release:
    """What a run takes over from a released model, besides its weights."""

    SIZES: ClassVar = ("size", "crop", "built_size")

    backbone: str
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    size: int | None = None
    crop: float | Literal["whole"] | None = None
    """The makers' own `views.eval_size` and `views.eval_crop`."""

    built_size: int | None = None
    """The size that its position embeddings are for. A run that lacks this has resampled them to
    `views.size`, once."""

    config: dict[str, Any] = field(default_factory=dict)
    """A Hugging Face model's config.json, or the arguments that a timm model's weights need."""
