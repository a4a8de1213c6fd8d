"""Checking a data set's first images on the login node, where listing all could take minutes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from hpc import catalog
from hpc.errors import InputError, MissingPackage
from pipelines import formats
from pipelines.choices import NO_CHOICES, Choices
from pipelines.config import Location
from pipelines.formats import published, stores
from pipelines.formats.listing import Entry, Listing, Remarks
from pipelines.formats.names import Split, base, is_bare, kind_of, may_be_a_scan

SEARCHED_FOR_KINDS, SEARCHED_FOR_LABELS, OPENED_FOR_TILES = 1000, 20_000, 100
_MAY_BE_STACKS = (".npy", ".tif", ".tiff")


@dataclass(frozen=True)
class QuickCheck:
    images: int
    """How many images were found. Counting may stop at the number that was asked for."""

    unlabelled: str | None = None
    """If no image has a label, this says why."""

    unopened: str | None = None
    """If a package is missing that the check needs, this says which."""

    first: str | None = None
    """The name of the first image."""

    only_class: str | None = None
    """If all the labels are the same, this is that label."""


def quick_check(
    key: str, location: Location, split: Split, count: int, choices: Choices = NO_CHOICES
) -> QuickCheck:
    try:
        format_ = formats.format_of(location, split, choices)
        if format_ == formats.USERS_OWN:  # The user's own code may need the job's image.
            return QuickCheck(count)
        if not isinstance(location, Path):
            return _of_named_set(location, split)
        if format_ == formats.PUBLISHED:
            return QuickCheck(count)
        if format_ in stores.KINDS:
            return _of_store(location, split, count, choices)
        listing, files_each = Listing(choices), max(1, len(choices.bands))
        if choices.tiling:
            return _of_tiles(location, format_, split, count, listing)
        entries = islice(formats.entries(location, format_, split, listing), 0, None, files_each)
        first = list(islice(entries, count))
        labels = _up_to_two_labels(chain(first, entries))
        if len(first) < count and any(_may_hold_many(entry.name) for entry in first):
            return _of_store(location, split, count, choices)
    except (MissingPackage, ModuleNotFoundError) as error:
        return QuickCheck(count, unopened=str(error))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    name = os.path.normpath(base(location) / (first[0].shard or "") / first[0].name)
    return _checked(len(first), name, labels, listing.remarks)


def refuse_idle_keys(paths: Mapping[Split, Location | None], choices: Choices) -> None:
    try:
        used = [formats.format_of(path, split, choices) for split, path in paths.items() if path]
    except InputError:  # `quick_check` says which key it is about.
        return
    for key, value in choices.given.items():
        if choices.tiling and key in ("images", "masks"):  # They may name a file's arrays.
            continue
        if value not in ("none", ("none",)) and not any(key in formats.keys_of(x) for x in used):
            raise InputError(f"data.{key} is set, but has no effect on {paths['train']}.")


def kinds_of_files(location: Location | None, split: Split, choices: Choices) -> set[str]:
    """Return the kind of a store, or the endings of the first images. `quick_check` has errors."""
    if not isinstance(location, Path):
        return set()
    try:
        if not formats.lists_files(format_ := formats.format_of(location, split, choices)):
            return {format_} & {*stores.KINDS}
        entries = formats.entries(location, format_, split, Listing(choices))
        names = (entry.name for entry in islice(entries, SEARCHED_FOR_KINDS))
        return {".dcm" if is_bare(x) and format_ != "filelist" else kind_of(x) for x in names}
    except (InputError, ModuleNotFoundError):
        return set()


def _may_hold_many(name: str) -> bool:
    return kind_of(name) in _MAY_BE_STACKS or may_be_a_scan(name)


def _of_named_set(name: str, split: Split) -> QuickCheck:
    if name == "demo":
        return QuickCheck(published.DEMO_COUNTS[split])
    if Path(name).exists() and not published.find(Path(name), split):
        raise InputError(
            f"{name} is both a published set and a folder here. For the folder, write ./{name}. "
            "For the published set, start from another folder."
        )
    return QuickCheck(published.SETS[name].training_images)


def _checked(
    images: int, first: str, classes: Sequence[str] | None, remarks: Remarks
) -> QuickCheck:
    if classes is None or classes[1:]:
        return QuickCheck(images, first=first)
    if classes:
        return QuickCheck(images, first=first, only_class=classes[0])
    return QuickCheck(images, remarks.why_unlabelled(first), first=first)


def _up_to_two_labels(entries: Iterator[Entry]) -> list[str] | None:
    """A label may come late. If the search finds no end, it gives None, and the job decides."""
    labels: dict[str, None] = {}
    for entry in islice(entries, SEARCHED_FOR_LABELS):
        labels |= {entry.label: None} if entry.label else {}
        if len(labels) == 2:
            return list(labels)
    return None if next(entries, None) else list(labels)


def _of_tiles(path: Path, format_: str, split: Split, count: int, listing: Listing) -> QuickCheck:
    """Only the job counts the tiles."""
    entries = list(formats.entries(path, format_, split, listing))
    tiling, bands = listing.choices.tiling, max(1, len(listing.choices.bands))
    opened = entries[: bands * (OPENED_FOR_TILES if tiling and tiling.resolution else 1)]
    catalog.load("pipelines.stores.tiles.listed:check")(str(base(path)), opened, listing)
    labels = None if listing.choices.labels_by_masks else _up_to_two_labels(iter(entries))
    return _checked(count, os.path.normpath(base(path) / entries[0].name), labels, listing.remarks)


def _of_store(path: Path, split: Split, count: int, choices: Choices) -> QuickCheck:
    source = catalog.load("pipelines.reading.sources:open_source")(path, split, choices)
    return _checked(len(source), source.name(0), source.classes, source.remarks)
