"""A folder of images, at any depth. An image's class is the top folder that it is in."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.formats.listing import Entry, Listing
from pipelines.formats.names import Split, is_image, is_litter, kind_of

KEYS = ("images",)
PICTURES = "pictures"
"""As `data.images`, this takes every image file that is not an array."""

_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_SAMPLED = 1000


def recognises(path: Path) -> bool:
    return path.is_dir()


def folders(path: Path) -> list[Path]:
    return [path]


def entries(path: Path, split: Split, listing: Listing) -> Iterator[Entry]:
    names, ending = images_in(path, listing), listing.choices.images
    if not ending:
        names = _of_one_kind(path, names)
        # A check before the queue takes only a few entries, and is to find a mixture too.
        names = chain(list(islice(names, _SAMPLED)), names)
    for name in names:
        if ending == PICTURES and _is_array(name):
            listing.remarks.leave_out("arrays among pictures", name)
        elif ending and ending != PICTURES and not name.lower().endswith(ending.lower()):
            listing.remarks.leave_out(f"files that don't end in {ending}", name)
        else:
            top, is_inside, _ = name.partition("/")
            yield Entry(name, top if is_inside and listing.wants_labels else None)


def _of_one_kind(path: Path, names: Iterator[str]) -> Iterator[str]:
    """Arrays among pictures may be masks, and pictures among arrays may be previews."""
    examples: dict[bool, str] = {}
    for name in names:
        examples.setdefault(_is_array(name), name)
        if len(examples) == 2:
            raise InputError(
                f"{path} has both pictures, such as {examples[False]}, and arrays, such as "
                f"{examples[True]}.\nSet data.images to {PICTURES} or to .npy."
            )
        yield name


def _is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def images_in(
    folder: Path, listing: Listing, prefix: str = "", parents: frozenset[Path] = frozenset()
) -> Iterator[str]:
    real = folder.resolve()
    if real in parents:
        listing.remarks.leave_out("links back up the tree", prefix)
        return
    listing(folder)
    try:
        children = sorted(_children(folder))
    except OSError as error:
        raise InputError(f"{folder} can't be listed: {error.strerror}.") from None
    for child in map(os.fsdecode, children):
        name, is_folder, _ = child.partition("\0")
        if is_litter(name):
            listing.remarks.leave_out("hidden files and folders", prefix + name)
        elif is_folder:
            yield from images_in(folder / name, listing, f"{prefix}{name}/", parents | {real})
        elif is_image(name):
            yield prefix + name
        else:
            _leave_out(folder / name, prefix + name, listing)


def _leave_out(file: Path, name: str, listing: Listing) -> None:
    kind = kind_of(name)
    listing.remarks.leave_out(f"{kind} files, which are not read as images", name)
    if kind in _TABLES and "/" not in name:
        listing.remarks.note(f"If {name} holds the labels, point data.path at it.")
    elif kind == ".tar" and "/" not in name:
        listing.remarks.note("data.format=shards would read the tar files instead.")


def _children(folder: Path) -> Iterator[bytes]:
    """Yield names as bytes, which are small and sort alike in any locale. A NUL marks a folder."""
    with os.scandir(folder) as scan:
        for count, entry in enumerate(scan):
            if count % 10_000 == 0:
                heartbeat.beat(f"{heartbeat.STARTING}: listing the images", alone=True)
            is_broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
            if is_broken and not (is_image(entry.name) or is_litter(entry.name)):
                # It may be a whole class, and training without it would go unnoticed.
                raise InputError(
                    f"{entry.path} links to {Path(entry).readlink()}, which does not exist here.\n"
                    "In a container, add that folder to container.binds."
                )
            yield os.fsencode(entry.name) + b"\0" * (not is_broken and entry.is_dir())
