"""How a path is read. `formats.resolve` decides it, and `open_source` follows it."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pipelines.formats.listing import Remarks
from pipelines.formats.names import Split
from pipelines.pixels import ChannelAxis, as_tuples


@dataclass(frozen=True, kw_only=True)
class Layout:
    """For a set of image files, the listing completes the layout, and the set's index holds it."""

    format: str
    root: Path | None = None
    images: str | None = None
    """The array, column or name ending of the images. It is "" for a file that is an array."""

    bands: tuple[str, ...] = ()
    """The same for each band, if an image's bands are stored apart."""

    masks: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    first_label: int | None = None
    split: str | None = None
    """The column that names each row's split."""

    splits: tuple[str, ...] = ()
    """The names of the splits that are read, if the path has any."""

    axes: str | None = None
    """What the axes of the arrays mean. Without it, a store's rows lie along the first axis."""

    hdu: tuple[str, ...] = ()
    channel_axis: ChannelAxis = "auto"
    """Where the source's images have their bands, if they are arrays."""

    as_stored: bool = False
    """Whether `_Unsigned` and valid ranges are ignored, as they were when an older run began."""

    image_per: Literal["row", "plane", "array", "file", "tile"] = "row"
    """What one image is. `plane` is for OME-Zarr, and for image files that hold stacks."""

    tiling: tuple[Any, ...] | None = None
    """The fields of a `Tiling`, if each file is many tiles."""

    array: str | None = None
    """The array that those are cut from, if a file holds several."""

    files: tuple[str, ...] = ()
    """A store's files, named from the path's folder. A path that is one store has none."""

    exceptions: Mapping[str, "Layout"] = field(default_factory=dict, hash=False)
    """The layouts of those files that are not read as the first one is."""

    remarks: Remarks = field(default_factory=Remarks, compare=False, repr=False)
    """What was chosen and what was left out, in words."""

    def as_keys(self, split: Split) -> list[str]:
        """Return the overrides that would give this layout."""
        keys: dict[str, object] = {
            "format": "list" if self.format == "filelist" else self.format,
            "root": self.root,
            "images": self.bands or self.array or self.images,
            "axes": self.axes,
            "hdu": self.hdu,
            "masks": self.masks,
            "labels": self.labels * (self.image_per != "array"),
            "first_label": self.first_label,
            "split": self.split,
            f"{split}_split": tuple(filter(None, self.splits)),
        }
        keys |= zip(
            ("tile_size", "tile_resolution", "tile_min_content"), self.tiling or (), strict=False
        )
        given = {key: value for key, value in keys.items() if value not in (None, "", ())}
        return [f"data.{key}={as_typed(value)}" for key, value in given.items()]

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "root": self.root and str(self.root),
            "exceptions": {name: own.as_json() for name, own in self.exceptions.items()},
            "remarks": asdict(self.remarks),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Layout":
        converted: dict[str, Any] = {
            "root": stored["root"] and Path(stored["root"]),
            "exceptions": {name: cls.from_json(own) for name, own in stored["exceptions"].items()},
            "remarks": Remarks(**stored["remarks"]),
        }
        return cls(**{name: as_tuples(value) for name, value in stored.items()} | converted)


def as_typed(value: object, *, in_a_list: bool = False) -> str:
    """Return a key's value as it is written on a command line."""
    if isinstance(value, tuple) and value[1:]:
        return f"[{','.join(as_typed(each, in_a_list=True) for each in value)}]"
    text = str(value[0] if isinstance(value, tuple) else value).replace("$", "$$")
    is_plain = re.fullmatch(r"[\w./ -]+" if in_a_list else r"[\w./ *-]+", text)
    return text if is_plain else json.dumps(text, ensure_ascii=False)
