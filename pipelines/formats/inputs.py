"""Checking a data set's first images on the login node, where listing all could take minutes."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from hpc import catalog
from hpc.errors import InputError, MissingPackage
from pipelines import formats
from pipelines.config import NO_CHOICES, Choices, Location
from pipelines.formats import Entry, Split, published, stores
from pipelines.formats.listing import Listing

log = logging.getLogger(__name__)

SEARCHED_FOR_LABELS = 20_000
_SPLITS = ("train", "val", "valid", "validation", "test")


@dataclass(frozen=True)
class QuickCheck:
    images: int
    """How many images were found. Counting may stop at the number that was asked for."""

    unlabelled: str | None = None
    """If no image has a label, this is the name of the first."""

    unopened: str | None = None
    """If a package is missing that the check needs, this says which."""

    first: str | None = None
    """The name of the first image."""

    only_class: str | None = None
    """If all the labels are the same, this is that label."""


def quick_check(
    key: str, location: Location, split: Split, count: int, choices: Choices = NO_CHOICES
) -> QuickCheck:
    if choices.is_users_own:  # The user's own code may need the job's image.
        return QuickCheck(count)
    if not isinstance(location, Path):
        if location != "demo" and Path(location).exists():
            log.warning(f"{key} means the published {location}. For the folder, write ./{location}")
        demo = published.DEMO_COUNTS[split]
        return QuickCheck(demo if location == "demo" else published.SETS[location].training_images)
    try:
        if not choices.format and published.find(location, split):
            return QuickCheck(count)
        if store_kind(location, choices):
            return _of_store(location, split, count, choices)
        entries = formats.entries(location, split, Listing(choices))
        first = list(islice(entries, count))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if first[0].label in _SPLITS and (location / "train").is_dir():
        log.warning(
            f'{key} has a folder for each split, so "{first[0].label}" counts as a class.\n'
            f"You may mean {location / 'train'}."
        )
    name = os.path.normpath(formats.base(location) / (first[0].shard or "") / first[0].name)
    return _checked(len(first), name, _up_to_two_labels(chain(first, entries)))


def store_kind(path: Path, choices: Choices) -> str | None:
    if choices.format:
        return choices.format if choices.format in stores.KINDS else None
    return stores.kind_of(path)


def folders(
    location: Location | None, split: Split = "train", choices: Choices = NO_CHOICES
) -> list[Path]:
    """Return the folders to bind into a container. Errors in the data are reported later."""
    root = [choices.root] if choices.root else []
    if not isinstance(location, Path):
        return root
    try:
        if choices.is_users_own or store_kind(location, choices):
            return [formats.base(location), *root]
        return formats.folders(location, split, choices) or [location.parent] * location.exists()
    except (InputError, OSError):
        return [formats.base(location), *root]


def _checked(images: int, first: str, classes: Sequence[str] | None) -> QuickCheck:
    if classes is None or classes[1:]:
        return QuickCheck(images, first=first)
    return QuickCheck(images, None if classes else first, None, first, next(iter(classes), None))


def _up_to_two_labels(entries: Iterator[Entry]) -> list[str] | None:
    """A label may come late. If the search finds no end, it gives None, and the job decides."""
    labels: dict[str, None] = {}
    for entry in islice(entries, SEARCHED_FOR_LABELS):
        labels |= {entry.label: None} if entry.label else {}
        if len(labels) == 2:
            return list(labels)
    return None if next(entries, None) else list(labels)


def _of_store(path: Path, split: Split, count: int, choices: Choices) -> QuickCheck:
    try:
        source = catalog.load("pipelines.reading.sources:open_source")(path, split, choices)
    except (MissingPackage, ModuleNotFoundError) as error:
        return QuickCheck(count, unopened=str(error))
    return _checked(len(source), source.name(0), source.classes)
