"""Tar files, such as WebDataset's shards: one file, a folder of them, or a glob or brace pattern.

`samples.py` finds the images and their labels in each.
"""

import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats import patterns, stores
from pipelines.formats.conventions import bands, masks, splits
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, base
from pipelines.formats.shards.samples import Found, samples_in
from pipelines.pixels import ChannelAxis

MANIFEST = "pack.json"
"""`hpc pack` writes this file beside the shards. It names the classes and the axis of the bands."""

MANIFEST_VERSION = 1
KEYS = ("images", "labels", "masks", "axes", "hdu", "split", "train_split", "val_split")

_TAR = re.compile(r"\.(tar|tar\.\w+|tgz)$", re.IGNORECASE)
_SEARCHED_FOR_CLASSES = 100_000


def recognises(path: Path) -> bool:
    return bool(_TAR.search(path.name)) if path.exists() else patterns.is_pattern(path)


def is_packed(path: Path) -> bool:
    return (path / MANIFEST).exists()


def manifest_of(path: Path) -> dict[str, Any]:
    return files.read_versioned(base(path) / MANIFEST, MANIFEST_VERSION)


def channel_axis(path: Path) -> ChannelAxis:
    declared: ChannelAxis = manifest_of(path).get("channel_axis", "auto")
    return declared


def folders(path: Path) -> list[Path]:
    return [base(path)]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    """The first and the last shard tell how all are laid out."""
    top, choices = base(path), listing.choices
    listing(top)
    _classes(top)  # A pack that is not finished may have no shard yet.
    shards = stores.files_of(path, "shards", split, listing)
    for folder in sorted({shard.parent for shard in shards} - {top}):
        listing(folder)
    ends = {x: _entries(x, top, listing) for x in dict.fromkeys([shards[0], shards[-1]])}
    survey = [entry for own in ends.values() for entry in own]
    found: Iterable[Entry] = chain.from_iterable(
        ends.pop(shard) if shard in ends else _entries(shard, top, listing) for shard in shards
    )
    if not is_packed(top):
        names = [entry.name for entry in survey]
        masks.refuse_masks(names, path, listing)
        if not (choices.images or choices.bands):
            bands.refuse_band_files(names, path)
    if listing.settled.get("split"):
        taken = splits.choose({entry.split for entry in survey}, path, split, listing)
        found = splits.only(taken, found, listing)
    else:
        folders = [entry.name.rpartition("/")[0] for entry in survey]
        found = splits.by_folders(found, folders, path, split, listing)
    found = masks.without_masks(found, path, listing)
    if endings := choices.bands or ((choices.images,) if choices.images else ()):
        found = (x for _, own in bands.with_endings(found, endings, listing) for x in own)
    return iter(found) if choices.labels else _with_class_folders(iter(found), listing)


def _entries(shard: Path, top: Path, listing: Listing) -> list[Entry]:
    listing(shard)
    name, named = str(shard.relative_to(top)), _classes(shard.parent)
    return [
        Entry(
            image.name,
            label and named.get(label, label),
            name,
            image.offset_data,
            image.size,
            split,
        )
        for image, label, split in _samples(shard, listing)
    ]


def _with_class_folders(found: Iterator[Entry], listing: Listing) -> Iterator[Entry]:
    """Where no member gives a label, the class is the first folder that not all images share."""
    first: list[Entry] = []
    seen: set[tuple[str, ...]] = set()
    for entry in islice(found, _SEARCHED_FOR_CLASSES):
        is_new_shard = bool(first) and entry.shard != first[-1].shard
        first.append(entry)
        if entry.label is not None or (is_new_shard and (len(seen) > 1 or seen == {()})):
            break
        seen.add(_folders_of(entry, listing))
    if len(seen) < 2 or first[-1].label is not None:
        yield from chain(first, found)
        return
    inside = ["/".join(folders) for folders in seen if folders]
    depth = len(Path(os.path.commonpath(inside)).parts) if len(inside) > 1 else 0
    listing.remarks.note("The labels are the folders in the tar files. data.labels changes that.")
    for entry in chain(first, found):
        folder = next(iter(_folders_of(entry, listing)[depth:]), None)
        yield entry._replace(label=entry.label or folder)


def _folders_of(entry: Entry, listing: Listing) -> tuple[str, ...]:
    """The folder of a band is no class, and nor is the folder that holds an image's bands."""
    _, name = bands.band_of(entry.name, listing.choices.bands) or (0, entry.name)
    return tuple(part for part in name.rstrip("/").split("/")[:-1] if part not in ("", "."))


def _classes(folder: Path) -> dict[str, str]:
    manifest = files.read_versioned(folder / MANIFEST, MANIFEST_VERSION)
    if manifest and not manifest["complete"]:
        raise InputError(f"{folder} is only partly packed. Run the same `hpc pack` again.")
    return {str(number): name for number, name in enumerate(manifest.get("classes", []))}


def _samples(shard: Path, listing: Listing) -> list[Found]:
    if not shard.is_file():  # Opening a pipe would block for ever.
        raise InputError(f"{shard} is not a regular file, so it can't be read as a shard.")
    try:
        with tarfile.open(shard, "r:") as tar:
            found = samples_in(tar, listing)
            # tarfile takes a file that is cut off between members, or in a header, for a whole one.
            assert tar.fileobj
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it has no proper end")
            if any(tar.fileobj.read(2 * tarfile.RECORDSIZE)):
                raise tarfile.ReadError("it goes on after its end, as files joined by cat do")
    except UnicodeDecodeError as error:
        label = error.object[:100]
        raise InputError(f"{shard} has a label that is not UTF-8: {label!r}.") from None
    except tarfile.TarError as error:
        raise InputError(
            f"{shard} is not a whole, uncompressed tar file: {error}.\n"
            "Shards are read in place, so decompress it, or copy it again."
        ) from None
    return found
