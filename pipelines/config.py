"""The recipe sections for images and their views."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from hpc.errors import InputError, SettingError
from hpc.settings.schema import Verbatim, check_positive, check_range

Location = Literal["demo", "cifar10", "cifar100", "mnist", "fashion-mnist"] | Path
"""Where images are: a published set by name, or a path."""

Backend = Literal["auto", "dali", "opencv", "torchvision"]

STAGE_VARIABLE = "SIMCLR_HPC_TASK_STAGE"
"""The supervisor sets this to the expanded `data.stage_dir`, because the container lacks the node's
variables."""

LARGE_SHARDED_SET = 100_000


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: Location = "demo"
    """The images: a folder, a list of files, COCO, tar shards, or a published set. `demo` is the
    built-in sample of Fashion-MNIST."""

    val_path: Location | None = None
    """Labelled images to score on. Unset: no scores, except for a set that is given by name."""

    backend: Backend = "auto"
    """What renders the views. `auto` is DALI on an NVIDIA GPU and opencv elsewhere. In a run that
    has a checkpoint, it is the backend that the run has used."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where images are decoded and views rendered. `auto` is where the model is. opencv always
    renders on the CPU."""

    threads: int | None = None
    """Threads for decoding and rendering on each rank, or opencv's worker processes. Unset: the
    CPUs that the rank has."""

    shuffle: Literal["auto", "global", "blocks"] = "auto"
    """`blocks` reads 16 neighbouring images at a time. `auto` chooses it for shards with 100,000
    images or more."""

    stage_dir: Verbatim | None = None
    """A folder on each node's own disk to copy the images to. Variables such as `$TMPDIR` are
    those of the node."""

    max_bad_fraction: float = 0.05
    """The run stops once more than this share of the files has been found bad."""

    def __post_init__(self) -> None:
        check_range(self, "threads", least=1)
        check_range(self, "max_bad_fraction", least=0, most=1)
        if self.backend == "opencv" and self.device == "cuda":
            raise SettingError("device", "is cuda, but data.backend=opencv renders on the CPU.")

    @property
    def validation(self) -> Location | None:
        return self.val_path or (None if isinstance(self.path, Path) else self.path)

    def reads_blocks(self, *, sharded: bool, images: int) -> bool:
        large = sharded and images >= LARGE_SHARDED_SET
        return self.shuffle == "blocks" or (self.shuffle == "auto" and large)

    def stage_folder(self) -> Path | None:
        """Return `stage_dir` with this node's variables expanded."""
        if not self.stage_dir:
            return None
        if STAGE_VARIABLE in os.environ:
            return Path(os.environ[STAGE_VARIABLE])

        def value(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if name and not os.environ.get(name):
                raise InputError(f"data.stage_dir uses ${name}, which is not set on this node.")
            return os.environ[name] if name else "$"

        path = re.sub(r"\$(?:(\w+)|\{(\w+)\}|\$)", value, os.path.expanduser(self.stage_dir))
        return Path(path).absolute()


Chance = float | tuple[float, ...]
"""A probability for all of an image's views, or one for each in turn."""

MAIN_GROUP = "main"


@dataclass(frozen=True, kw_only=True)
class ViewGroup:
    """Further views of each image. A key that is unset takes its value from `views`."""

    count: int | None = None
    size: int | None = None
    crop_area: tuple[float, float] | None = None
    flip_probability: float | None = None
    color_strength: float | None = None
    color_jitter: tuple[float, float, float, float] | None = None
    color_probability: float | None = None
    gray_probability: float | None = None
    blur_probability: Chance | None = None
    solarize_probability: Chance | None = None


@dataclass(frozen=True, kw_only=True)
class ViewsConfig:
    kind: Literal["simclr", "foveated", "supervised"] = "simclr"
    """`simclr` is two crops of each image, mirrored, recoloured and blurred. `supervised` is one,
    only mirrored. `foveated` is several stacks of concentric windows."""

    count: int | None = None
    """How many crops each image gives. Unset: as `kind` says."""

    size: int = 224
    """The side of a view, in pixels."""

    crop_area: tuple[float, float] = (0.08, 1.0)
    """The smallest and the largest fraction of an image's area that a crop covers."""

    flip_probability: float = 0.5
    """How often a view is mirrored."""

    color_strength: float = 1.0
    """Multiplies `color_jitter`."""

    color_jitter: tuple[float, float, float, float] = (0.8, 0.8, 0.8, 0.2)
    """How far brightness, contrast, saturation and hue vary, at a `color_strength` of 1."""

    color_probability: float = 0.8
    """How often a view's colours are jittered."""

    gray_probability: float = 0.2
    """How often a view is made grey."""

    blur_probability: Chance = 0.5
    """How often a view is blurred. A list has a value for each of an image's views."""

    solarize_probability: Chance = 0.0
    """How often the values above half the range are inverted. It takes a list too."""

    groups: dict[str, ViewGroup] = field(default_factory=dict, hash=False)
    """Further groups of crops by name, such as `local: {count: 8, size: 96}`. A group can have its
    own value for each key from `count` to here. A `count` of 0 removes it."""

    mean: tuple[float, ...] = ()
    """What is subtracted from each channel, on a scale of 1. Unset: that of the released model that
    the run starts from, or else ImageNet's."""

    std: tuple[float, ...] = ()
    """What each channel is then divided by. Unset: as for `mean`."""

    eval_crop: float = 0.875
    """The share of an image's shorter side that the centre crop keeps, for scoring."""

    windows: tuple[int, ...] = (640, 400, 240, 100, 30)
    """For foveated views: the side of each window in pixels. The image is first stretched to a
    square as large as the first window."""

    fixations: int = 11
    """For foveated views: how many each image gives. Each makes a positive pair with the next."""

    max_angle: float = 30.0
    """For foveated views: the largest rotation in either direction, in degrees."""

    eval_fixations: int = 5
    """For foveated views: how many fixed views of an image have their features concatenated for
    scoring."""

    @property
    def per_image(self) -> int:
        """How many views of the main group an image gives in training."""
        return self.count or {"simclr": 2, "supervised": 1, "foveated": self.fixations}[self.kind]

    def by_group(self) -> dict[str, "ViewsConfig"]:
        """Return the whole settings of each group of views, with the main group first."""
        found = {MAIN_GROUP: self}
        for name, group in self.groups.items():
            own = {key: value for key, value in vars(group).items() if value is not None}
            try:
                if group.count != 0:
                    found[name] = replace(self, groups={}, **own)
            except SettingError as error:
                raise SettingError(f"groups.{name}.{error.key}", error.complaint) from None
        return found

    @property
    def per_scored_image(self) -> int:
        return self.eval_fixations if self.kind == "foveated" else 1

    @property
    def channels(self) -> int:
        return 3 * len(self.windows) if self.kind == "foveated" else 3

    def __post_init__(self) -> None:
        check_range(self, "fixations", least=2, most=256)
        check_range(self, "eval_fixations", least=1, most=256)
        check_range(self, "max_angle", least=0, most=180)
        if not self.windows or not 0 < min(self.windows) <= max(self.windows) == self.windows[0]:
            raise SettingError("windows", "must be sides above 0, with the widest first.")
        if self.kind == "foveated" and self.size * self.windows[0] > 4096 * min(self.windows):
            raise SettingError(
                "size", f"is {self.size}, too large for foveated windows. They usually have 30."
            )
        check_range(self, "size", least=8, most=4096)
        check_range(self, "color_strength", least=0, most=2.5)
        check_range(self, "eval_crop", least=0.1, most=1)
        check_range(self, "flip_probability", "color_probability", least=0, most=1)
        check_range(self, "gray_probability", "blur_probability", least=0, most=1)
        check_range(self, "solarize_probability", "color_jitter", least=0, most=1)
        check_range(self, "count", least=1, most=64)
        check_positive(self, "std")
        for key in ("blur_probability", "solarize_probability"):
            if isinstance(each := getattr(self, key), tuple) and len(each) != self.per_image:
                raise SettingError(key, f"has {len(each)} values, for {self.per_image} views.")
        for key in ("mean", "std"):
            if len(each := getattr(self, key)) not in (0, 1, 3) or max(each, default=0) > 1:
                raise SettingError(key, "must be one value or three, on a scale of 1.")
        for key in ("count", "groups", "solarize_probability"):
            if self.kind == "foveated" and getattr(self, key):
                raise SettingError(key, "is not for foveated views.")
        if MAIN_GROUP in self.groups:
            raise SettingError(
                "groups", f"can't have {MAIN_GROUP}, which `views` itself describes."
            )
        least, most = self.crop_area
        if not 0 < least <= most <= 1:
            raise SettingError(
                "crop_area", f"is [{least}, {most}], but needs 0 < least <= most <= 1."
            )
        self.by_group()
