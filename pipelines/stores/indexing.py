"""Listing a set of image files into an index, which is cached until the set changes."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import time
from array import array
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.storage import cache, files
from hpc.storage.single_writer import find_or_make
from pipelines import formats
from pipelines.choices import Choices
from pipelines.formats import Layout, Split
from pipelines.formats.conventions.axes import PLAIN
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import base
from pipelines.stores import stacks
from pipelines.stores.index import FORMAT_VERSION, HEADER_LENGTH, Index, choices_as_json, stamp_of
from pipelines.stores.labels import in_order
from pipelines.stores.scans.census import Census
from pipelines.stores.stacks import stack_file
from pipelines.stores.tiles import listed, survey
from pipelines.stores.tiles.scene import Scene

log = logging.getLogger(__name__)

RULES_VERSION = 4
"""Raise this when a format lists the same path differently, so that cached indexes are not used."""

MOST_FOLDERS, SEARCHED_FOR_STACKS, FIRST_SURVEYED = 50_000, 256, 4
OLD_KEPT_S = 14 * 86400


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
        if choices.tiling and not find():
            listing = Listing(choices)
            entries = list(formats.entries(path, layout.format, split, listing))
            survey.share_the_work(_scenes(path, entries, listing))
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


def _scenes(path: Path, entries: list[Entry], listing: Listing) -> list[Scene]:
    """A large image is watched itself, since its survey depends on its content."""
    scenes = listed.scenes_of(str(base(path)), entries, listing)
    for file in (each for scene in scenes for each in (*scene.paths, scene.mask) if each):
        listing(Path(file))
    return scenes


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
    census, spread, of_tiles = Census(path, layout, listing), _Spread(), {}
    entries = census.of(formats.entries(path, layout.format, split, listing))
    if choices.tiling:
        whole, most = list(entries), most and FIRST_SURVEYED
        of_tiles = listed.columns(_scenes(path, whole, listing)[:most], listing)
        entries = iter(whole)
        digest.update(of_tiles["tiles"].data)
    for entry in islice(entries, most and most * max(1, len(layout.bands))):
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

    arrays = {name: np.asarray(column) for name, column in columns.items()} | of_tiles
    classes, renumbered = in_order(labels)
    arrays["labels"] = renumbered[arrays["labels"]]
    arrays["watched"] = np.frombuffer(b"\0".join(watched), np.uint8)
    top = base(path)
    layout = replace(layout, **listing.settled, image_per="tile" if choices.tiling else "row")
    if not census.has_scans and _holds_stacks(path, spread.entries, layout, choices):
        layout = replace(layout, image_per="plane")
    header: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "location": str(path),
        "layout": layout.as_json(),
        "choices": choices_as_json(choices),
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
    file.write(text + HEADER_LENGTH.pack(len(text)))


def _holds_stacks(path: Path, some: list[Entry], layout: Layout, choices: Choices) -> bool:
    if choices.as_rows or choices.as_stored or choices.tiling:
        return False
    if layout.format != "zip":
        sample = [stack_file(str(base(path)), entry) for entry in some]
        return stacks.holds_stacks(sample, choices.axes, layout.channel_axis)
    if choices.axes not in (None, *PLAIN):
        raise InputError(f"stacks of images can't be read inside {path}. Unpack it.")
    return False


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
    stamp = stamp_of(path)
    # A change within the same tick of the file system's clock would leave the stamp as it is.
    changed_ns = int(stamp.partition("/")[0])
    tick_s = 0.02 if changed_ns % 10**9 else 1.0
    if 0 <= (age_s := time.time() - changed_ns / 1e9) < tick_s:
        time.sleep(tick_s - age_s)
    return os.fsencode(f"{stamp} {path}")
