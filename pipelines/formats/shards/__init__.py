"""Tar files, such as WebDataset's shards: one file, a folder of them, or a glob or brace pattern.

`samples.py` finds the images and their labels in each.
"""

import contextlib
import os
import re
import tarfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.storage import files
from pipelines.formats import folder, patterns
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, base, is_image, is_litter
from pipelines.formats.shards.samples import samples_in

MANIFEST = "pack.json"
"""`hpc pack` writes this file beside the shards. It names the classes and the axis of the bands."""

MANIFEST_VERSION = 1
KEYS = ("images", "labels")

_TAR = re.compile(r"\.(tar|tar\.\w+|tgz)$", re.IGNORECASE)
_COMPARED = 100
_SEARCHED_FOR_CLASSES = 100_000


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return bool(_TAR.search(path.name)) if path.exists() else patterns.is_pattern(path)
    if (path / MANIFEST).exists():
        return True
    with os.scandir(path) as scan:
        names = [entry.name for entry in islice(scan, 1000) if not is_litter(entry.name)]
    if not (tars := sorted(filter(_TAR.search, names))):
        return False
    # An archive that was left beside what it held is not the data, and nor is a picture that was
    # left beside the shards.
    loose = len(list(islice(folder.images_in(path, Listing()), _COMPARED)))
    packed = 0
    with contextlib.suppress(tarfile.TarError, OSError):
        for name in filter(lambda name: (path / name).is_file(), tars[:_COMPARED]):
            with tarfile.open(path / name, "r:") as tar:
                packed += sum(is_image(each.name) for each in islice(tar, 10 * _COMPARED))
            if packed > 2 * _COMPARED:
                break
    return not loose or (loose < _COMPARED and 2 * loose < packed)


def declared(path: Path) -> dict[str, Any]:
    manifest = files.read_versioned(base(path) / MANIFEST, MANIFEST_VERSION)
    return {"channel_axis": manifest.get("channel_axis", "auto")}


def folders(path: Path) -> list[Path]:
    return [base(path)]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    found = _entries(path, listing)
    return found if listing.choices.labels else _with_class_folders(found, listing)


def _entries(path: Path, listing: Listing) -> Iterator[Entry]:
    top = base(path)
    listing(top)
    classes = {top: _classes(top)}
    for shard in _shards(path, listing):
        if shard.parent not in classes:
            listing(shard.parent)
            classes[shard.parent] = _classes(shard.parent)
        listing(shard)
        name, named = str(shard.relative_to(top)), classes[shard.parent]
        for image, label in _samples(shard, listing):
            label = named.get(label, label) if label else None
            yield Entry(image.name, label, name, image.offset_data, image.size)


def _with_class_folders(found: Iterator[Entry], listing: Listing) -> Iterator[Entry]:
    """Where no member gives a label, the class is the first folder that not all images share."""
    first: list[Entry] = []
    seen: set[tuple[str, ...]] = set()
    for entry in islice(found, _SEARCHED_FOR_CLASSES):
        is_new_shard = bool(first) and entry.shard != first[-1].shard
        first.append(entry)
        if entry.label is not None or (is_new_shard and (len(seen) > 1 or seen == {()})):
            break
        seen.add(_folders_of(entry))
    if len(seen) < 2 or first[-1].label is not None:
        yield from chain(first, found)
        return
    inside = ["/".join(folders) for folders in seen if folders]
    depth = len(Path(os.path.commonpath(inside)).parts) if len(inside) > 1 else 0
    listing.remarks.note("The labels are the folders in the tar files. data.labels changes that.")
    for entry in chain(first, found):
        yield entry._replace(label=entry.label or next(iter(_folders_of(entry)[depth:]), None))


def _folders_of(entry: Entry) -> tuple[str, ...]:
    return tuple(part for part in entry.name.split("/")[:-1] if part not in ("", "."))


def _shards(path: Path, listing: Listing) -> list[Path]:
    if path.exists() and not path.is_dir():
        return [path]
    shards = []
    for file in sorted(path.iterdir()) if path.is_dir() else patterns.expand(path):
        is_named = _TAR.search(file.name) or (listing.choices.format and not path.is_dir())
        if is_named and not is_litter(file.name):
            shards.append(file)
        elif not (path.is_dir() and file.name in (MANIFEST, "bad-files.jsonl")):
            hint = " (data.format=folder reads loose images instead)"
            is_loose = file.is_dir() or is_image(file.name)
            listing.remarks.leave_out("things beside the shards" + hint * is_loose, file.name)
    if not shards:
        raise InputError(f"{path} matches no tar shards. For images, name a folder or a list.")
    return shards


def _classes(folder: Path) -> dict[str, str]:
    manifest = files.read_versioned(folder / MANIFEST, MANIFEST_VERSION)
    if manifest and not manifest["complete"]:
        raise InputError(f"{folder} is only partly packed. Run the same `hpc pack` again.")
    return {str(number): name for number, name in enumerate(manifest.get("classes", []))}


def _samples(shard: Path, listing: Listing) -> list[tuple[tarfile.TarInfo, str | None]]:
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
