"""How a run turns the values in its files into its model's input. Nothing here imports NumPy."""

from dataclasses import dataclass
from typing import Any, Literal

ChannelAxis = Literal["auto", "first", "last"]
Pairs = tuple[tuple[float, float], ...]

Kind = Literal["rgb", "values", "rows", "photos-1", "photos"]
"""`rgb` are 8-bit photos, which every backend renders. `values` are images of any other depth or
number of bands, and are rendered in floating point. `rows` are not rendered at all.

The last two are photos as earlier releases read them, for the runs that began that way. `photos-1`
leaves every file to PIL or DALI, and `photos` stretches a faint deep image to its own range."""


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """It is measured once, by `pipelines.reading.measuring`, and then kept with the run.

    The model gets ((value - black) / (white - black) - mean) / std, and 0 where there is no data.
    """

    kind: Kind = "rgb"
    dtype: str = "uint8"
    bands: int = 3
    """How many bands a file has."""

    channel_axis: ChannelAxis = "auto"
    """Where a plain array has its bands."""

    channels: tuple[int, ...] = (0, 1, 2)
    """The bands that the model gets. Rows have this only if some were picked."""

    range: Pairs = ()
    """Black and white in each channel."""

    per_image: bool = False
    """Whether each image is first brought to its own range."""

    clips: bool = False
    """Whether values beyond the range become black or white."""

    limits: Pairs = ()
    """The lowest and the highest value that reach the model, in each channel. An image is clipped
    to them, and a row that passes them is bad. A run that began without them goes on so."""

    nodata: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """Photos have these only if they were measured."""

    shape: tuple[int, ...] = ()
    """The shape of a row, as the model gets it."""

    as_stored: bool = False
    """Whether files are decoded as they were when an older run began: a TIFF's pages are bands, its
    scale and its deep white-is-zero are ignored, and AVIF and HEIC have 8 bits."""

    asked: str | None = None
    """The settings that it was measured under. It is None if nothing has been measured."""

    @property
    def are_photos(self) -> bool:
        return self.kind in ("rgb", "photos-1", "photos")

    @property
    def count(self) -> int:
        """How many channels the model gets."""
        return len(self.channels) or self.bands

    def __str__(self) -> str:
        if self.are_photos:
            return "8-bit photos"
        if self.kind == "rows":
            return f"rows of {self.dtype}, shaped {self.shape}"
        return f"{self.bands} band{'s' * (self.bands > 1)} of {self.dtype}"


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


PHOTOS = Pixels()
