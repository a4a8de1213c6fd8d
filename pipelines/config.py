"""The recipe sections for images and their views."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from hpc.errors import InputError, SettingError
from hpc.settings.schema import NOT_A_KEY, check_bounds
from hpc.settings.values import Count, Positive, Shaped, Share, UsersOwn, Verbatim, Whole
from pipelines.choices import READING_KEYS, Choices, Tiling
from pipelines.pixels import PHOTOS, ChannelAxis, Pixels

Location = Literal["demo", "cifar10", "cifar100", "mnist", "fashion-mnist"] | Path
"""Where images are: a published set by name, or a path."""

Backend = Literal["auto", "dali", "opencv", "torchvision"]

STAGE_VARIABLE = "SIMCLR_HPC_TASK_STAGE"
"""The supervisor sets this to the expanded `data.stage_dir`, because the container lacks the node's
variables."""

LARGE_SHARDED_SET = 100_000

Format = Literal[
    "folder", "list", "coco", "shards", "zip", "npy", "hdf5", "zarr", "matlab", "parquet", "arrow",
    "image",
]  # fmt: skip
Pair = tuple[float, float]


class Axes(Shaped):
    pattern, in_words = "[nctz]*(y[nctz]*x|x[nctz]*y)[nctz]*", "letters such as nyxc, with y and x"


class MaskValue(Shaped):
    pattern, in_words = r"none|-?\d{1,7}|#[0-9a-fA-F]{6}", "a number, a colour or none"


@dataclass(frozen=True, kw_only=True)
class ReadingConfig:
    """Where a set is, and how it is read. `data` and each of `eval.sets` have these keys."""

    path: Location = "demo"
    """The images: a folder, a list of files, COCO, tar shards, a zip file, arrays, Parquet, Arrow,
    or a published set. `demo` is the built-in sample of Fashion-MNIST."""

    val_path: Location | None = None
    """Labelled images to score on. Unset: no scores, except for a set that is given by name."""

    val_fraction: Annotated[float, Interval(gt=0, lt=1)] | None = None
    """The share of each class of `path` to hold out for scoring, in place of a `val_path`. It is
    never trained on."""

    group_by: str | None = None
    """A column, `folder` or `file`. A group, such as a patient or a scene, is never on both sides
    of a split. With `none`, each image stands alone. Unset: a DICOM file's patient, or the volume
    that a slice is from."""

    split: str | None = None
    """The column, array or JSON key that names each row's split. With `none`, a path is read whole,
    whatever its names say. Unset: one that is called `split` or the like."""

    train_split: tuple[str, ...] = ()
    """The splits that `path` gives, if it has several. Unset: the one that is called `train`."""

    val_split: str | None = None
    """The split that `val_path` gives, if it has several. Unset: the one that is called `val`,
    `dev` or the like, or else `test`."""

    format: Format | UsersOwn | None = None
    """How both paths are read, or your own `module:function`. Unset: as each path tells."""

    root: Path | None = None
    """The folder that the names in a list or a COCO file start from. Unset: one near that file."""

    images: str | tuple[str, ...] | None = None
    """The column or array that holds the images, or how their files' names end, such as
    `right.jpg`. `pictures`, `dicom`, `nifti` and `fits` are all of a folder's files of that kind.
    A list has one for each band, such as `[B02.tif, B03.tif]`. `red/` is a folder, and `"*B02*"`
    may stand anywhere in a name. Unset: the only usual one."""

    masks: tuple[str, ...] = ()
    """The folder, column or array of the label masks, or how their names end, or a pattern such as
    `mask_*`. A list names several kinds. They are never read as images. `none` says that there
    are no masks. Images that have masks and no other labels are scored by `miou`."""

    ignore_label: tuple[MaskValue, ...] = ()
    """The values in a mask that mean no class, such as `11` or `"#e0e0c0"`, or `none`. Unset: 255,
    if the other values count from 0."""

    labels: tuple[str, ...] = ()
    """The column, array, tar member or JSON key that holds the labels, or several columns, or
    `none`. Unset: the only usual one."""

    first_label: int | None = None
    """The label that means the first class, where a store or a Dataset lists the names of its
    classes. Unset: 0, unless the labels are exactly the numbers from 1 to that of the names."""

    axes: Axes | None = None
    """What the axes of an array or a TIFF's pages are, with a letter for each: `n` images, `c`
    bands, `t` time, `z`, `y` and `x`. Each place along `n`, `t` and `z` is an image. Unset: as the
    file names them, or else as their only usual order."""

    tile_size: Annotated[int, Interval(ge=8, le=4096)] | None = None
    """The side of a [tile](../guides/tiles.md), in pixels. Each slide, scene or large array is then
    many samples, which are cut as they are needed."""

    tile_resolution: Positive | None = None
    """The size of a tile's pixel: in microns for slides, and in the map's unit for scenes. Unset:
    each file's finest pixels, whatever their size."""

    tile_min_content: Share = 0.5
    """The least share of a tile that is neither background nor no-data."""

    hdu: tuple[str, ...] = ()
    """The parts of each FITS file to read, by name, number or a pattern such as `CCD*`. Unset:
    those that are called `SCI` or the like, or else all images if they have the same name."""

    channels: tuple[Whole, ...] = ()
    """The bands to take, counted from 0. Unset: all."""

    channel_axis: ChannelAxis = "auto"
    """Whether an array has its bands before or after its height and width, where the file does not
    say. `auto` is the one end of the shape that is 4 or less, or that leaves a square."""

    range: Literal["auto", "each"] | Pair | tuple[Pair, ...] | None = None
    """The values that mean black and white: a pair, or a pair for each channel. Values beyond them
    are clipped. `auto` is measured on the set, and `each` on every image alone. Those clip only
    wild values.
    Unset: `auto`, except for 8-bit photos."""

    nodata: float | None = None
    """A value that means no data, as NaN does. Unset: what each file declares."""

    def __post_init__(self) -> None:
        check_bounds(self)
        for black, white in self.pairs:
            if black >= white:
                raise SettingError("range", f"has [{black}, {white}], but black comes first.")
        if self.val_fraction and self.val_path:
            raise SettingError("val_fraction", "and val_path are both set. Choose one.")
        if self.ignore_label and not self.has_masks:
            raise SettingError("ignore_label", "is set, but there are no masks.")
        if self.val_split and self.val_split.casefold() in map(str.casefold, self.train_split):
            raise SettingError("val_split", f"is {self.val_split}, which is in data.train_split.")
        if not (isinstance(self.path, Path) or self.val_path or self.choices.is_users_own):
            for key in self.choices.given:
                raise SettingError(key, f"is set, but data.path is the published {self.path}.")

    @property
    def choices(self) -> Choices:
        images = (self.images,) if isinstance(self.images, str) else self.images or ()
        choices = Choices(**{key: getattr(self, key) for key in (*READING_KEYS, "group_by")})
        by_axes: dict[str, ChannelAxis] = {"cyx": "first", "yxc": "last"}
        tiling = (self.tile_resolution, self.tile_min_content, self.nodata)
        return choices._replace(
            tiling=Tiling(self.tile_size, *tiling) if self.tile_size else None,
            format=self.format and str(self.format),
            images=images[0] if len(images) == 1 else None,
            bands=images if images[1:] else (),
            axes=self.axes and str(self.axes),
            channel_axis=by_axes.get((self.axes or "").lstrip("n"), self.channel_axis),
        )

    def choices_for(self, split: str) -> Choices:
        top, val = self.path, self.val_path
        if split == "train" and isinstance(top, Path) and isinstance(val, Path):
            for outer, inner in ((top, val), (top.resolve(), val.resolve())):
                if outer in inner.parents:
                    return self.choices._replace(held_out=top / inner.relative_to(outer))
        return self.choices

    @property
    def pairs(self) -> tuple[Pair, ...]:
        """The pairs that `range` gives: none, one, or one for each channel."""
        given: Any = () if self.range in (None, "auto", "each") else self.range
        return (given,) if given and not isinstance(given[0], tuple) else tuple(given)

    @property
    def has_masks(self) -> bool:
        return self.masks not in ((), ("none",))

    @property
    def validation(self) -> Location | None:
        is_published = not (isinstance(self.path, Path) or self.choices.is_users_own)
        return self.val_path or (self.path if is_published or self.val_fraction else None)


@dataclass(frozen=True, kw_only=True)
class DataConfig(ReadingConfig):
    backend: Backend = "auto"
    """What renders the views. `auto` is DALI for photos on an NVIDIA GPU, and otherwise opencv. In
    a run that has a checkpoint, it is the backend that the run has used."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where images are decoded and views rendered. `auto` is where the model is. opencv always
    renders on the CPU."""

    threads: Count | None = None
    """Threads for decoding and rendering on each rank, or opencv's worker processes. Unset: the
    CPUs that the rank has."""

    shuffle: Literal["auto", "global", "blocks"] = "auto"
    """`blocks` reads 16 neighbouring images at a time, or a store's own chunks. `auto` chooses it
    for shards with 100,000 images or more, and for a chunked store of over 512 MiB."""

    stage_dir: Verbatim | None = None
    """A folder on each node's own disk to copy the images to. Variables such as `$TMPDIR` are
    those of the node."""

    max_bad_fraction: Share = 0.05
    """The run stops once more than this share of the files has been found bad."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend == "opencv" and self.device == "cuda":
            raise SettingError("device", "is cuda, but data.backend=opencv renders on the CPU.")
        if self.tile_size and self.stage_dir:
            raise SettingError("stage_dir", "is not for tiles, which are read where they lie.")
        if self.group_by and not (self.val_fraction or self.val_path):
            raise SettingError("group_by", "needs data.val_fraction or data.val_path.")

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


Chance = Share | tuple[Share, ...]
"""A probability for all of an image's views, or one for each in turn."""

Crop = Literal["whole"] | float
MAIN_GROUP, USUAL_CROP = "main", 0.875


@dataclass(frozen=True, kw_only=True)
class ViewGroup:
    """Further views of each image. A key that is unset takes its value from `views`."""

    count: int | None = None
    size: int | None = None
    crop_area: tuple[float, float] | None = None
    flip_probability: float | None = None
    vertical_flip_probability: float | None = None
    quarter_turns: bool | None = None
    color_strength: float | None = None
    color_jitter: tuple[float, float, float, float] | None = None
    color_probability: float | None = None
    gray_probability: float | None = None
    blur_probability: Chance | None = None
    solarize_probability: Chance | None = None
    stain_jitter: float | None = None


@dataclass(frozen=True, kw_only=True)
class ViewsConfig:
    kind: Literal["simclr", "foveated", "supervised", "none"] = "simclr"
    """`simclr` is two crops of each image, mirrored, recoloured and blurred. `supervised` is one,
    only mirrored. `foveated` is several stacks of concentric windows. With `none`, rows of any
    shape go to the backbone as they are."""

    count: Annotated[int, Interval(ge=1, le=64)] | None = None
    """How many crops each image gives. Unset: as `kind` says."""

    size: Annotated[int, Interval(ge=8, le=4096)] = 224
    """The side of a view, in pixels."""

    crop_area: tuple[float, float] = (0.08, 1.0)
    """The smallest and the largest fraction of an image's area that a crop covers."""

    flip_probability: Share = 0.5
    """How often a view is mirrored."""

    vertical_flip_probability: Share = 0.0
    """How often a view is flipped upside down."""

    quarter_turns: bool = False
    """Turn each view by 0, 90, 180 or 270 degrees, at random."""

    color_strength: Annotated[float, Interval(ge=0, le=2.5)] = 1.0
    """Multiplies `color_jitter`."""

    color_jitter: tuple[Share, Share, Share, Share] = (0.8, 0.8, 0.8, 0.2)
    """How far brightness, contrast, saturation and hue vary, at a `color_strength` of 1. The last
    two need three channels."""

    color_probability: Share = 0.8
    """How often a view's colours are jittered."""

    gray_probability: Share = 0.2
    """How often a view is made grey. It needs three channels."""

    blur_probability: Chance = 0.5
    """How often a view is blurred. A list has a value for each of an image's views."""

    solarize_probability: Chance = 0.0
    """How often the values above half the range are inverted. It takes a list too."""

    stain_jitter: Annotated[float, Interval(ge=0, le=0.5)] = 0.0
    """How far the amounts of haematoxylin, eosin and DAB vary in a bright-field slide. Each is
    multiplied by up to this much more or less than 1, and moves by up to a fifth of this."""

    groups: dict[str, ViewGroup] = field(default_factory=dict, hash=False)
    """Further groups of crops by name, such as `local: {count: 8, size: 96}`. A group can have its
    own value for each key from `count` to here. A `count` of 0 removes it."""

    transform: UsersOwn | None = None
    """Your own `module:function(views, uniforms)`, which changes each batch of training views."""

    mean: Literal["auto"] | tuple[float, ...] = ()
    """What is subtracted from each channel, on a scale from black at 0 to white at 1. `auto` is
    measured. Unset: for photos, that of the released model that the run starts from, or else
    ImageNet's; `auto` for other images; and nothing for rows."""

    std: Literal["auto"] | tuple[Positive, ...] = ()
    """What each channel is then divided by. Unset: as for `mean`."""

    eval_size: Annotated[int, Interval(ge=8, le=4096)] | None = None
    """The side of the view that is scored, embedded and exported. Unset: that of the released model
    that the run starts from, unless it trains a classifier, or else `size`."""

    eval_crop: Literal["whole"] | Annotated[float, Interval(ge=0.1, le=1)] | None = None
    """The share of an image's shorter side that this view keeps, at the centre. `whole` stretches
    all of the image to a square. Unset: as for that released model, or else 0.875."""

    windows: tuple[int, ...] = (640, 400, 240, 100, 30)
    """For foveated views: the side of each window in pixels. The image is first stretched to a
    square as large as the first window."""

    fixations: Annotated[int, Interval(ge=2, le=256)] = 11
    """For foveated views: how many each image gives. Each makes a positive pair with the next."""

    max_angle: Annotated[float, Interval(ge=0, le=180)] = 30.0
    """For foveated views: the largest rotation in either direction, in degrees."""

    eval_fixations: Annotated[int, Interval(ge=1, le=256)] = 5
    """For foveated views: how many fixed views of an image have their features concatenated for
    scoring."""

    pixels: Pixels = field(default=PHOTOS, metadata=NOT_A_KEY)
    """What was measured on the run's images."""

    released: tuple[int | None, Crop | None] = field(default=(None, None), metadata=NOT_A_KEY)
    """The `eval_size` and `eval_crop` of the released model that the run starts from."""

    @property
    def scored(self) -> "ViewsConfig":
        """The settings of the view that is scored, with no key left open."""
        size, crop = self.released
        size = self.eval_size or size if self.kind in ("simclr", "supervised") else None
        crop = self.eval_crop or crop or USUAL_CROP
        return replace(self, size=size or self.size, eval_size=size, eval_crop=crop, groups={})

    @property
    def per_image(self) -> int:
        """How many views of the main group an image gives in training."""
        return self.count or {"simclr": 2, "foveated": self.fixations}.get(self.kind, 1)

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
        return 3 * len(self.windows) if self.kind == "foveated" else self.pixels.count

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one view, as the model gets it."""
        return self.pixels.shape or (self.channels, self.size, self.size)

    def __post_init__(self) -> None:
        check_bounds(self)
        if not self.windows or not 0 < min(self.windows) <= max(self.windows) == self.windows[0]:
            raise SettingError("windows", "must be sides above 0, with the widest first.")
        if self.kind == "foveated" and self.size * self.windows[0] > 4096 * min(self.windows):
            raise SettingError(
                "size", f"is {self.size}, too large for foveated windows. They usually have 30."
            )
        for key in ("blur_probability", "solarize_probability"):
            if isinstance(each := getattr(self, key), tuple) and len(each) != self.per_image:
                raise SettingError(key, f"has {len(each)} values, for {self.per_image} views.")
        for key in ("mean", "std"):
            given = () if self.kind == "none" else getattr(self, key)
            if given != "auto" and max(given, default=0) > 1:
                raise SettingError(key, "must be on a scale of 1. data.range takes raw values.")
        for_crops = (
            "groups",
            "solarize_probability",
            "vertical_flip_probability",
            "quarter_turns",
            "stain_jitter",
        )
        for key in {"foveated": ("count", *for_crops), "none": for_crops}.get(self.kind, ()):
            if getattr(self, key):
                raise SettingError(key, f"is not for views.kind={self.kind}.")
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


def asked_of(data: DataConfig, views: ViewsConfig) -> str:
    """Return the settings that a measurement depends on. For plain photos there are none."""
    asked: dict[str, Any] = {"channels": data.channels, "range": data.range, "nodata": data.nodata}
    asked |= {"axis": None if data.channel_axis == "auto" else data.channel_axis}
    asked |= {"mean": views.mean, "std": views.std, "rows": views.kind == "none" or None}
    return json.dumps({key: value for key, value in asked.items() if value not in (None, ())})
