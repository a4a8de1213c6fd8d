"""The index of a set of image files: made once, and memory-mapped by every rank.

The file holds the names with a NUL after each, then an array for each column, then a JSON header,
and last the header's length in 8 bytes. Numbers are little-endian.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import struct
import tempfile
import time
from array import array
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.storage import cache, files
from hpc.storage.single_writer import find_or_make
from pipelines import formats
from pipelines.choices import NO_CHOICES, Choices
from pipelines.formats import Layout, Split
from pipelines.formats.conventions.axes import PLAIN
from pipelines.formats.listing import Entry, Listing, Remarks
from pipelines.formats.names import base
from pipelines.stores import stacks
from pipelines.stores.labels import in_order
from pipelines.stores.scans.census import Census
from pipelines.stores.stacks import stack_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
"""Version 2 adds the choices, the remarks and the absent folders to the header. Version 3 adds the
layout, by which several files may be one image, or one file several. A set of scans also has the
columns `images` and `groups`."""

RULES_VERSION = 4
"""Raise this when a format lists the same path differently, so that cached indexes are not used."""

MOST_FOLDERS, SEARCHED_FOR_STACKS = 50_000, 256
OLD_KEPT_S = 14 * 86400
_LENGTH = struct.Struct("<Q")


class Index:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        """`path` is for messages."""
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            (length,) = _LENGTH.unpack(self._map[-_LENGTH.size :])
            header = json.loads(self._map[-_LENGTH.size - length : -_LENGTH.size])
        except (ValueError, struct.error):
            raise InputError(f"{path} is damaged. Remove it, to list the images again.") from None
        files.check_version(path, header.get("format_version"), FORMAT_VERSION)
        self._columns: dict[str, Any] = header["columns"]
        self.location: str = header["location"]
        self._choices: list[Any] = header.get("choices", _as_json(NO_CHOICES))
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

        self.labels = self._column("labels")
        self.shard, self.offset, self.size = map(self._column, ("shard", "offset", "size"))
        self._starts = self._column("starts")
        self.images, self.groups = self._column("images"), self._column("groups")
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
        if _as_json(choices._replace(root=None)) != [self._choices[0], None, *self._choices[2:]]:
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
        return (self.location, self._choices) == (str(path), _as_json(choices))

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
        for line in self._column("watched").tobytes().split(b"\0"):
            stamp, _, name = os.fsdecode(line).partition(" ")
            heartbeat.beat(f"{heartbeat.STARTING}: looking for new images", alone=True)
            if _stamp(Path(name)) != stamp:
                return False
        return True

    def _column(self, name: str) -> NDArray[Any]:
        dtype, start, count = self._columns.get(name, ("u1", 0, 0))
        return np.frombuffer(self._map, dtype, count, start)


def cached(path: Path, layout: Layout, split: Split, choices: Choices) -> Index:
    """Return the index of a path. Of all the processes that ask at once, one makes it."""
    key = cache.key(FORMAT_VERSION, RULES_VERSION, path, layout.format, split, *choices)
    file = cache.folder() / "indexes" / key

    def find() -> Index | None:
        try:
            index = Index.read(file)
        except (FileNotFoundError, NotADirectoryError, InputError):
            return None
        return index if index.is_fresh() else None

    def make() -> Index:
        with files.replacing(file) as output:
            _write(output, path, layout, split, choices)
            _keep_for_its_readers(file)
        return Index.read(file)

    try:
        return find_or_make(file, find, make)
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(cache.folder()):
            raise
        log.warning(
            f"the list of images can't be cached in {cache.folder()}: {error.strerror}.\n"
            f"Each rank makes its own. Set {cache.VARIABLE} to a folder that the nodes share."
        )
    return uncached(path, layout, split, choices)


def uncached(
    path: Path, layout: Layout, split: Split, choices: Choices, most: int | None = None
) -> Index:
    """Return an index for this process alone, of all images or of the `most` first ones."""
    with tempfile.TemporaryFile() as output:
        _write(output, path, layout, split, choices, most)
        output.flush()
        return Index(output, path)


def _as_json(choices: Choices) -> list[Any]:
    """Version 2 has only the first four."""
    given = choices.given
    first = [choices.format, choices.root and str(choices.root), choices.images, [*choices.labels]]
    later = (key for key in given if key not in ("format", "root", "labels", "first_label"))
    return first + [f"{key}={given[key]}" for key in later if given[key] != choices.images]


def _keep_for_its_readers(file: Path) -> None:
    """Keep a hard link to an index that is about to be replaced.

    On NFS, removing the last name of a mapped file crashes the jobs that map it on other machines.
    """
    with contextlib.suppress(OSError):
        for older in file.parent.glob(f"{file.name}.old-*"):
            if time.time() - older.stat().st_ctime > OLD_KEPT_S:
                older.unlink()
        file.with_name(f"{file.name}.old-{time.time_ns()}").hardlink_to(file)


def _write(
    file: IO[bytes],
    path: Path,
    layout: Layout,
    split: Split,
    choices: Choices,
    most: int | None = None,
) -> None:
    watched: list[bytes] = []
    columns = {"starts": array("q"), "labels": array("i")}
    columns |= {"shard": array("i"), "offset": array("q"), "size": array("q")}
    labels: dict[str, int] = {}
    shards: dict[str, int] = {}
    digest, position = hashlib.sha256(), 0
    parents: set[str] = set()
    listing = Listing(choices, lambda each: watched.append(_watch(each)))
    most = most and most * max(1, len(layout.bands))
    spread, census = _Spread(), Census(path, layout, listing)
    for entry in islice(census.of(formats.entries(path, layout.format, split, listing)), most):
        spread.add(entry)
        name = os.fsencode(entry.name)
        digest.update(b"\0" + name if position else name)
        columns["starts"].append(position)
        position += file.write(name + b"\0")
        label = -1 if entry.label is None else labels.setdefault(entry.label, len(labels))
        columns["labels"].append(label)
        if entry.shard is not None:
            columns["shard"].append(shards.setdefault(entry.shard, len(shards)))
            columns["offset"].append(entry.offset)
            columns["size"].append(entry.size)
        elif len(parents) <= MOST_FOLDERS:
            parents.add(entry.name.rpartition("/")[0])
        if len(columns["starts"]) % 1000 == 0:
            heartbeat.beat(f"{heartbeat.STARTING}: listing the images", alone=True)
    digest.update(columns["size"])
    columns |= census.columns(len(columns["starts"]))

    arrays = {name: np.asarray(column) for name, column in columns.items()}
    classes, renumbered = in_order(labels)
    arrays["labels"] = renumbered[arrays["labels"]]
    arrays["watched"] = np.frombuffer(b"\0".join(watched), np.uint8)
    top = base(path)
    sample = [stack_file(str(top), entry) for entry in spread.entries]
    may_have_stacks = not (choices.as_rows or choices.as_stored or census.has_scans)
    if layout.format == "zip" and may_have_stacks:
        if choices.axes not in (None, *PLAIN):
            raise InputError(f"stacks of images can't be read inside {path}. Unpack it.")
        may_have_stacks = False
    has_stacks = may_have_stacks and stacks.holds_stacks(sample, choices.axes, layout.channel_axis)
    layout = replace(layout, **listing.settled, image_per="plane" if has_stacks else "row")
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "location": str(path),
        "layout": layout.as_json(),
        "choices": _as_json(choices),
        "remarks": asdict(listing.remarks),
        "absent": _absent(top, parents) if len(parents) <= MOST_FOLDERS else None,
        "base": str(top),
        "fingerprint": digest.hexdigest()[:16],
        "edition": hashlib.sha256(arrays["watched"].data).hexdigest()[:16],
        "classes": classes,
        "is_medical": census.is_medical,
        "shards": [(name, (top / name).stat().st_size) for name in shards],
        "columns": {},
    }
    for title, values in arrays.items():
        position += file.write(bytes(-position % 8))
        header["columns"][title] = (values.dtype.str, position, len(values))
        position += file.write(values.data)
    text = json.dumps(header).encode()
    file.write(text + _LENGTH.pack(len(text)))


class _Spread:
    """Keeps some of a stream's entries, evenly spaced however long it turns out to be."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._count, self._step = 0, 1

    def add(self, entry: Entry) -> None:
        if self._count % self._step == 0:
            self.entries.append(entry)
        self._count += 1
        if len(self.entries) == SEARCHED_FOR_STACKS:
            self.entries, self._step = self.entries[::2], 2 * self._step


def _absent(top: Path, folders: Iterable[str]) -> list[str]:
    """A list may name folders that never were. Any other that goes missing is only away."""
    paths = (os.path.normpath(top / each) for each in folders)
    return sorted(filterfalse(os.path.isdir, paths))


def _watch(path: Path) -> bytes:
    stamp = _stamp(path)
    # A change within the same tick of the file system's clock would leave the stamp as it is.
    changed_ns = int(stamp.partition("/")[0])
    tick_s = 0.02 if changed_ns % 10**9 else 1.0
    if 0 <= (age_s := time.time() - changed_ns / 1e9) < tick_s:
        time.sleep(tick_s - age_s)
    return os.fsencode(f"{stamp} {path}")


def _stamp(path: Path) -> str:
    try:
        found = path.stat()
    except OSError:
        return "0/missing"
    # ctime is used because cp, tar and rsync set the modification time back.
    return f"{found.st_ctime_ns}/{found.st_size}"
