"""How a path is read. `formats.resolve` decides it, and `open_source` follows it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pipelines.formats.listing import Remarks
from pipelines.pixels import ChannelAxis


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A store's layout names all that is read. For a set of image files, `root`, `images` and
    `labels` are the keys as they were given, and the set's index holds what they led to."""

    format: str
    root: Path | None = None
    images: str | None = None
    """The array or column of images. It is "" for a file that is itself an array."""

    labels: tuple[str, ...] = ()
    first_label: int | None = None
    channel_axis: ChannelAxis = "auto"
    """Where arrays have their bands, if the files declare that."""

    axes: str | None = None
    """What the axes of the arrays mean. Without it, a store's rows lie along the first axis."""

    as_stored: bool = False
    """Whether `_Unsigned` and valid ranges are ignored, as they were when an older run began."""

    image_per: Literal["row", "plane", "array", "file"] = "row"
    """What one image of a store is."""

    files: tuple[str, ...] = ()
    """A store's files, named from the path's folder. A path that is one store has none."""

    exceptions: Mapping[str, "Layout"] = field(default_factory=dict, hash=False)
    """The layouts of those files that are not read as the first one is."""

    remarks: Remarks = field(default_factory=Remarks, compare=False, repr=False)
    """What was chosen and what was left out, in words."""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "root": self.root and str(self.root),
            "labels": list(self.labels),
            "files": list(self.files),
            "exceptions": {name: own.as_json() for name, own in self.exceptions.items()},
            "remarks": asdict(self.remarks),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Layout":
        converted = {
            "root": stored["root"] and Path(stored["root"]),
            "labels": tuple(stored["labels"]),
            "files": tuple(stored["files"]),
            "exceptions": {name: cls.from_json(own) for name, own in stored["exceptions"].items()},
            "remarks": Remarks(**stored["remarks"]),
        }
        return cls(**{**stored, **converted})
