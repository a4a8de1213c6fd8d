"""Checking a data set's first images on the login node, where listing all could take minutes."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from hpc import catalog
from hpc.errors import InputError, MissingPackage
from pipelines import formats
from pipelines.config import NO_CHOICES, Choices, Location
from pipelines.datasets import published
from pipelines.formats import Entry, Split, stores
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
    return QuickCheck(len(first), first[0].name if _lacks_labels(first, entries) else None)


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


def _lacks_labels(first: list[Entry], rest: Iterator[Entry]) -> bool:
    """The first label may come late. If a search finds no end, the job decides."""
    searched = islice(chain(first, rest), SEARCHED_FOR_LABELS)
    return not any(entry.label for entry in searched) and next(rest, None) is None


def _of_store(path: Path, split: Split, count: int, choices: Choices) -> QuickCheck:
    try:
        source = catalog.load("pipelines.reading.sources:open_source")(path, split, choices)
    except (MissingPackage, ModuleNotFoundError) as error:
        return QuickCheck(count, unopened=str(error))
    return QuickCheck(len(source), None if source.classes else source.name(0))
