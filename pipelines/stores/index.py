"""The index of a set of image files: made once, and memory-mapped by every rank.

The file holds the names with a NUL after each, then an array for each column, then a JSON header,
and last the header's length in 8 bytes. Numbers are little-endian.
"""

import json
import mmap
import os
import struct
import time
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.storage import files
from pipelines.choices import NO_CHOICES, Choices
from pipelines.formats import Layout
from pipelines.formats.listing import Entry, Remarks
from pipelines.formats.names import base

FORMAT_VERSION = 3
"""Version 2 adds the choices, the remarks and the absent folders to the header. Version 3 adds the
layout, by which several files may be one image, or one file several. It also has columns for the
surveys of tiles, and for the images and the group of each scan."""

HEADER_LENGTH = struct.Struct("<Q")


class Index:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        """`path` is for messages."""
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            (length,) = HEADER_LENGTH.unpack(self._map[-HEADER_LENGTH.size :])
            header = json.loads(self._map[-HEADER_LENGTH.size - length : -HEADER_LENGTH.size])
        except (ValueError, struct.error):
            raise InputError(f"{path} is damaged. Remove it, to list the images again.") from None
        files.check_version(path, header.get("format_version"), FORMAT_VERSION)
        self._columns: dict[str, Any] = header["columns"]
        self.location: str = header["location"]
        self._choices: list[Any] = header.get("choices", choices_as_json(NO_CHOICES))
        self.layout = Layout.from_json(header["layout"]) if "layout" in header else None
        self.remarks = Remarks(**header.get("remarks", {}))
        self.listed_ns = time.time_ns()
        """A file that is written after this has changed under whoever uses the index."""

        self._moved = "", ""
        absent = header.get("absent")
        self._absent = None if absent is None else set(absent)
        self.base: str = header["base"]
        self.fingerprint: str = header["fingerprint"]
        self.edition: str = header["edition"]
        """A hash that changes whenever a folder, list or shard of the data set does."""

        self.classes: list[str] = header["classes"]
        self.shards: list[tuple[str, int]] = header["shards"]
        """The name and size of each."""

        self.labels = self.column("labels")
        self.shard, self.offset, self.size = map(self.column, ("shard", "offset", "size"))
        self._starts = self.column("starts")
        self.images, self.groups = self.column("images"), self.column("groups")
        """How many images each scan has, and its patient or volume. Other sets have neither."""

        self.is_medical: bool = header.get("is_medical", False)
        self.is_of_zips = bool(self.layout and self.layout.format == "zip")

    @classmethod
    def read(cls, path: Path) -> "Index":
        with path.open("rb") as file:
            return cls(file, path)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        start = int(self._starts[index])
        name = os.fsdecode(self._map[start : self._map.find(b"\0", start)])
        old, new = self._moved
        return new + name[len(old) :] if old and name.startswith(old) else name

    def entry(self, index: int) -> Entry:
        label = self.classes[self.labels[index]] if self.labels[index] >= 0 else None
        if not self.shards:
            return Entry(self.name(index), label)
        shard, _ = self.shards[self.shard[index]]
        return Entry(self.name(index), label, shard, int(self.offset[index]), int(self.size[index]))

    def move_to(self, path: Path, choices: Choices) -> bool:
        """Take the names to lie under another path, if that is read under the same choices."""
        root = self._choices[1]
        if choices_as_json(choices._replace(root=None)) != [
            self._choices[0],
            None,
            *self._choices[2:],
        ]:
            return False
        old, self.base = self.base, str(base(path))
        # A list's absolute names move with data.root, or else with the list.
        self._moved = (
            (f"{root}/", f"{choices.root}/")
            if root and choices.root
            else (f"{old}/", f"{self.base}/")
        )
        absent = self._absent
        self._absent = absent and {each.replace(*self._moved, 1) for each in absent}
        return True

    def is_of(self, path: Path, choices: Choices) -> bool:
        return (self.location, self._choices) == (str(path), choices_as_json(choices))

    def had_folder(self, folder: Path) -> bool | None:
        """Return whether an image's folder was there at the listing, or None if that is unknown."""
        if self._absent is None:
            return True if self.location == self.base else None
        return os.path.normpath(folder) not in self._absent

    def copy_to(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with files.replacing(path) as file:
            file.write(self._map)

    def is_fresh(self) -> bool:
        for line in self.column("watched").tobytes().split(b"\0"):
            stamp, _, name = os.fsdecode(line).partition(" ")
            heartbeat.beat(f"{heartbeat.STARTING}: looking for new images", alone=True)
            if stamp_of(Path(name)) != stamp:
                return False
        return True

    def column(self, name: str) -> NDArray[Any]:
        dtype, start, count = self._columns.get(name, ("u1", 0, 0))
        return np.frombuffer(self._map, dtype, count, start)


def choices_as_json(choices: Choices) -> list[Any]:
    """Version 2 has only the first four."""
    given = choices.given
    first: list[Any] = [
        choices.format,
        choices.root and str(choices.root),
        choices.images,
        [*choices.labels],
    ]
    later = (key for key in given if key not in ("format", "root", "labels", "first_label"))
    first += [list(choices.tiling)] if choices.tiling else []
    return first + [f"{key}={given[key]}" for key in later if given[key] != choices.images]


def stamp_of(path: Path) -> str:
    try:
        found = path.stat()
    except OSError:
        return "0/missing"
    # ctime is used because cp, tar and rsync set the modification time back.
    return f"{found.st_ctime_ns}/{found.st_size}"
