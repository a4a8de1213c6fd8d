"""Checking a data set's first images on the login node, where listing all could take minutes."""

import logging
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from hpc.errors import InputError
from pipelines import formats
from pipelines.config import Location
from pipelines.datasets import published
from pipelines.formats import Split

log = logging.getLogger(__name__)

_SPLITS = ("train", "val", "valid", "validation", "test")


@dataclass(frozen=True)
class QuickCheck:
    images: int
    """How many images were found. Counting may stop at the number that was asked for."""

    unlabelled: str | None = None
    """If none of those images has a label, this is the name of the first."""


def quick_check(key: str, location: Location, split: Split, count: int) -> QuickCheck:
    if not isinstance(location, Path):
        if location != "demo" and Path(location).exists():
            log.warning(f"{key} means the published {location}. For the folder, write ./{location}")
        demo = published.DEMO_COUNTS[split]
        return QuickCheck(demo if location == "demo" else published.SETS[location].training_images)
    try:
        if published.find(location, split):
            return QuickCheck(count)
        first = list(islice(formats.entries(location, split), count))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if first[0].label in _SPLITS and (location / "train").is_dir():
        log.warning(
            f'{key} has a folder for each split, so "{first[0].label}" counts as a class.\n'
            f"You may mean {location / 'train'}."
        )
    return QuickCheck(len(first), None if any(entry.label for entry in first) else first[0].name)


def folders(location: Location | None) -> list[Path]:
    """Return the folders to bind into a container. Errors in the data are reported later."""
    if not isinstance(location, Path):
        return []
    try:
        return formats.folders(location) or [location.parent] * location.exists()
    except (InputError, OSError):
        return [formats.base(location)]
