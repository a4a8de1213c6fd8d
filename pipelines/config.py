"""The recipe sections for images and their views."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpc.errors import SettingError
from hpc.schema import check_range

Location = Literal["demo"] | Path
"""Where images are: a built-in set by name, or a folder."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: Location = "demo"
    """A folder of images, with or without class folders. `demo` is the built-in sample of
    Fashion-MNIST."""

    val_path: Location | None = None
    """Images in class folders to score the encoder on. Unset: no scores, except on the demo set,
    which has its own."""

    backend: Literal["auto", "dali", "torchvision"] = "auto"
    """What renders the views. `auto` is DALI, or torchvision on a system that DALI has no build
    for."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where DALI works. `auto` is where the model is."""

    threads: int | None = None
    """Threads for decoding and rendering on each rank. Unset: the CPUs that the rank has."""

    def __post_init__(self) -> None:
        check_range(self, "threads", least=1)
        if self.backend == "torchvision" and self.device == "cuda":
            raise SettingError("device", "is cuda, but the torchvision backend renders on the CPU.")

    @property
    def validation(self) -> Location | None:
        return self.val_path or ("demo" if self.path == "demo" else None)


@dataclass(frozen=True, kw_only=True)
class ViewsConfig:
    kind: Literal["simclr"] = "simclr"
    """Two views of each image, each cropped, flipped, recoloured and blurred."""

    size: int = 224
    """The side of a view, in pixels."""

    crop_area: tuple[float, float] = (0.08, 1.0)
    """The least and the most of an image that a crop covers."""

    flip_probability: float = 0.5
    """How often a view is mirrored."""

    color_strength: float = 1.0
    """Brightness, contrast and saturation vary by 0.8 times this, and hue by 0.2 times."""

    color_probability: float = 0.8
    """How often a view's colours are jittered."""

    gray_probability: float = 0.2
    """How often a view is made grey."""

    blur_probability: float = 0.5
    """How often a view is blurred."""

    eval_crop: float = 0.875
    """The share of an image's shorter side that the centre crop keeps, for scoring."""

    def __post_init__(self) -> None:
        check_range(self, "size", least=8, most=4096)
        check_range(self, "color_strength", least=0, most=2.5)
        check_range(self, "eval_crop", least=0.1, most=1)
        check_range(self, "flip_probability", "color_probability", least=0, most=1)
        check_range(self, "gray_probability", "blur_probability", least=0, most=1)
        least, most = self.crop_area
        if not 0 < least <= most <= 1:
            raise SettingError(
                "crop_area", f"is [{least}, {most}], but needs 0 < least <= most <= 1."
            )
