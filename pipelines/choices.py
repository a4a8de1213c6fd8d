"""What a format is told about how to read a path."""

from pathlib import Path
from typing import Any, NamedTuple

from pipelines.pixels import ChannelAxis


class Tiling(NamedTuple):
    """The keys of `data` that decide which tiles a file has."""

    size: int
    resolution: float | None
    min_content: float
    nodata: float | None


class Choices(NamedTuple):
    """The keys of `data` that say what a path does not tell, and what follows from other keys."""

    format: str | None = None
    root: Path | None = None
    images: str | None = None
    labels: tuple[str, ...] = ()
    first_label: int | None = None
    bands: tuple[str, ...] = ()
    """This is `data.images`, if that is a list."""

    masks: tuple[str, ...] = ()
    axes: str | None = None
    hdu: tuple[str, ...] = ()
    split: str | None = None
    train_split: tuple[str, ...] = ()
    val_split: str | None = None
    group_by: str | None = None
    channel_axis: ChannelAxis = "auto"
    held_out: Path | None = None
    """Where the validation images are, if that is inside the path. They are left out."""

    as_rows: bool = False
    """Whether the samples are rows of any shape, and not images."""

    as_stored: bool = False
    """Whether the run began when an array's named axes and valid range were still ignored."""

    tiling: Tiling | None = None

    @property
    def labels_by_masks(self) -> bool:
        """Whether a tile takes its label from a mask, and not from its file."""
        return bool(self.tiling) and self.masks not in ((), ("none",)) and not self.labels

    @property
    def is_users_own(self) -> bool:
        return ":" in (self.format or "")

    @property
    def given(self) -> dict[str, Any]:
        """The keys of `READING_KEYS` that are set."""
        keys = {key: getattr(self, key) for key in READING_KEYS}
        keys["images"] = self.bands or self.images
        return {key: value for key, value in keys.items() if value not in (None, ())}


READING_KEYS = (
    "format", "root", "images", "labels", "first_label", "masks", "axes", "split", "train_split",
    "val_split", "hdu",
)  # fmt: skip
NO_CHOICES = Choices()
