"""Holding out a share of a set for scoring, as `data.val_fraction` and `data.group_by` say.

Each image or group has a hash of its name, and each class holds out those with the lowest. So the
split depends on neither the seed, the number of ranks nor the folder that the set is in.
"""

import base64
import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.settings.config import RunConfig
from hpc.storage import files
from pipelines import formats
from pipelines.config import Choices, DataConfig, Location
from pipelines.formats import Split
from pipelines.formats.names import base
from pipelines.reading.sources import open_source
from pipelines.stores.interface import Source
from pipelines.stores.subset import Subset

FORMAT_VERSION = 1

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Sides:
    """Which images are on which side. A run keeps this, so that no image ever changes sides."""

    keys: dict[str, Any]
    held_out: list[str]
    trained_on: Hashes

    def write(self, file: Path) -> None:
        hashes = base64.b64encode(self.trained_on.astype("<u8").tobytes()).decode()
        record = {**self.keys, "held_out": self.held_out, "hashes_of_the_others": hashes}
        files.write_json(file, {"format_version": FORMAT_VERSION, **record})

    @classmethod
    def read(cls, file: Path, data: DataConfig) -> "Sides | None":
        """Return the sides that a file records, if they were made under the same keys."""
        stored, keys = files.read_versioned(file, FORMAT_VERSION), _keys(data)
        if not keys.items() <= stored.items():
            return None
        hashes = np.frombuffer(base64.b64decode(stored["hashes_of_the_others"]), "<u8")
        return cls(keys, stored["held_out"], hashes)


def divide(
    source: Source, data: DataConfig, choices: Choices, run: RunConfig, earlier: Sides | None = None
) -> tuple[dict[Split, Source], Sides]:
    """Return both parts. The images of `earlier` stay on their sides, with their groups."""
    assert data.val_fraction
    earlier = earlier or Sides(_keys(data), [], np.empty(0, np.uint64))
    name_of = _namer(source, data.path, choices)
    own = _hashes(map(name_of, range(len(source))))
    is_held, is_trained = np.isin(own, _hashes(earlier.held_out)), np.isin(own, earlier.trained_on)
    if (is_new := ~(is_held | is_trained)).any():
        units = (
            _hashes(groups_of(source, data.path, "train", choices, run)) if data.group_by else own
        )
        is_held |= is_new & _held_out(units, source.labels, data.val_fraction, is_held, is_trained)
    if is_held.all() or not is_held.any():
        what = f"groups of data.group_by={data.group_by}" if data.group_by else "images"
        raise InputError(
            f"data.val_fraction is {data.val_fraction}, but each class has too few {what} to "
            "hold out that share and train on the rest."
        )
    added = map(name_of, np.flatnonzero(is_new & is_held).tolist())
    trained_on = np.union1d(earlier.trained_on, own[~is_held])
    train, val = (Subset(source, np.flatnonzero(side)) for side in (~is_held, is_held))
    return {"train": train, "val": val}, Sides(
        earlier.keys, [*earlier.held_out, *added], trained_on
    )


def open_split(
    path: Location, split: Split, data: DataConfig, choices: Choices, run: RunConfig,
    earlier: Sides | None = None,
) -> Source:  # fmt: skip
    """Open one split of a path, for a command that reads only one."""
    if not data.val_fraction:
        return open_source(path, split, choices, run)
    whole = open_source(path, "train", choices, run)
    return divide(whole, replace(data, path=path), choices, run, earlier)[0][split]


def groups_of(
    source: Source, path: Location, split: Split, choices: Choices, run: RunConfig
) -> list[str]:
    """Return each image's group. A column of groups is read as one of labels would be."""
    column, indices = choices.group_by, range(len(source))
    if column in ("folder", "file"):
        places = map(_placer(source, path, choices), indices)
        if column == "file":
            return [file for file, _ in places]
        has_folders = source.sharded or (source.layout and source.layout.image_per == "array")
        return [os.path.dirname(inner if has_folders else file) for file, inner in places]  # noqa: PTH120
    if "labels" not in formats.keys_of(formats.format_of(path, split, choices)):
        raise InputError(
            f"data.group_by is {column}, but {path} has no columns. Use folder or file."
        )
    try:
        found = open_source(
            path, split, choices._replace(labels=(str(column),), first_label=0), run
        )
    except InputError as error:
        raise InputError(str(error).replace("data.labels", "data.group_by")) from None
    groups = {found.name(at): label for at, label in enumerate(found.labels.tolist())}
    numbers = [groups.get(source.name(at), -1) for at in indices]
    if -1 in numbers:
        raise InputError(
            f"data.group_by is {column}, but {source.name(numbers.index(-1))} has none."
        )
    return [found.classes[number] for number in numbers]


def _held_out(
    units: Hashes, labels: NDArray[Any], fraction: float, is_held: Flags, is_trained: Flags
) -> Flags:
    """`units` has the hash of each image's group. A group counts for its most frequent class."""
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if 2 * (labels.max() + 1) > (labels >= 0).sum():  # Nearly every label differs, as numbers do.
        labels = np.minimum(labels, 0)
    pairs, counts = np.unique(np.stack([unit, labels]), axis=1, return_counts=True)
    classes = np.full(len(sizes), -1)
    np.put(classes, *pairs[:, np.argsort(counts * (pairs[1] >= 0), kind="stable")])
    is_fixed = np.bincount(unit, is_trained) > 0
    held = (np.bincount(unit, is_held) > 0) & ~is_fixed
    by_class, owed = np.argsort(classes, kind="stable"), 0.0
    for own in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        if classes[own[0]] < 0 <= labels.max():  # Images with no label can't be scored.
            continue
        # What one class holds out too much or too little, the next makes up for, up to an image.
        owed = (
            float(np.clip(owed, -1, 1)) + fraction * sizes[own].sum() - sizes[own][held[own]].sum()
        )
        free = own[~(held[own] | is_fixed[own])]
        for each in free[: None if is_fixed[own].any() else -1].tolist():  # Some are left to train.
            if sizes[each] <= 2 * owed:
                held[each], owed = True, owed - sizes[each]
    return held[unit]


def _keys(data: DataConfig) -> dict[str, Any]:
    return {"val_fraction": data.val_fraction, "group_by": data.group_by}


def _placer(source: Source, path: Location, choices: Choices) -> Callable[[int], tuple[str, str]]:
    """The places start at the set's own folder, so that they stay when it moves."""
    tops = [f"{top}/" for top in (choices.root, isinstance(path, Path) and base(path)) if top]

    def place_of(index: int) -> tuple[str, str]:
        file, inner = source.place(index)
        return next((file.removeprefix(x) for x in tops if file.startswith(x)), file), inner

    return place_of


def _namer(source: Source, path: Location, choices: Choices) -> Callable[[int], str]:
    place_of = _placer(source, path, choices)
    return lambda index: "/".join(filter(None, place_of(index)))


def _hashes(names: Iterable[str]) -> Hashes:
    digests = bytearray()
    for count, name in enumerate(names):
        if count % 10_000 == 0:
            heartbeat.beat(f"{heartbeat.STARTING}: holding out the validation images", alone=True)
        digests += hashlib.blake2b(os.fsencode(name), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")
