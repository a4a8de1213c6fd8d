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
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from hpc.settings.config import RunConfig
from hpc.storage import files
from pipelines import formats
from pipelines.choices import Choices
from pipelines.config import DataConfig, Location
from pipelines.formats import Split, stores
from pipelines.formats.names import base
from pipelines.reading.sources import open_source
from pipelines.stores.interface import Source
from pipelines.stores.scans.census import ALONE, NO_PATIENT
from pipelines.stores.subset import Subset
from pipelines.stores.tiles.source import Tiles

FORMAT_VERSION = 1
CHECKED_ROWS = 4
_KEYS = ("val_fraction", "group_by")
_OTHER_GROUPS = (
    "If the files don't tell the patients apart, set data.group_by to a column, to folder or to "
    "file. With none, each image stands alone."
)

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Sides:
    """Which images are on which side. A run keeps this, so that no image ever changes sides."""

    keys: dict[str, Any]
    held_out: list[str]
    trained_on: Hashes
    rows: dict[str, str]
    """A store's rows have only numbers. The hashes of a few show whether they have moved."""

    is_inherited: bool = False
    """Whether these are the sides of another run, whose weights this one starts from."""

    def write(self, file: Path) -> None:
        hashes = base64.b64encode(self.trained_on.astype("<u8").tobytes()).decode()
        record = {"held_out": self.held_out, "hashes_of_the_others": hashes, "rows": self.rows}
        files.write_json(file, {"format_version": FORMAT_VERSION, **self.keys, **record})

    @classmethod
    def read(cls, file: Path, *, is_inherited: bool) -> "Sides | None":
        if not (stored := files.read_versioned(file, FORMAT_VERSION)):
            return None
        hashes = np.frombuffer(base64.b64decode(stored["hashes_of_the_others"]), "<u8")
        keys = {key: stored[key] for key in _KEYS}
        return cls(keys, stored["held_out"], hashes, stored["rows"], is_inherited)


def divide(
    source: Source, data: DataConfig, choices: Choices, run: RunConfig, earlier: Sides | None = None
) -> tuple[dict[Split, Source], Sides]:
    """Return both parts. The images of `earlier` stay on their sides, with their groups."""
    assert data.val_fraction
    if isinstance(source, Tiles):  # The tiles of one file overlap in training, and are much alike.
        parts, sides = divide(source.whole_files, data, choices, run, earlier)
        return {side: source.of_files(cast(Subset, x)) for side, x in parts.items()}, sides
    name_of, keys = _namer(source, data.path, choices), {x: getattr(data, x) for x in _KEYS}
    own = _hashes(map(name_of, range(len(source))))
    if not (earlier and _applies(earlier, source, own, keys)):
        earlier = Sides(keys, [], own[:0], {})
    is_held, is_trained = np.isin(own, _hashes(earlier.held_out)), np.isin(own, earlier.trained_on)
    if (is_new := ~(is_held | is_trained)).any():
        units = _units(source, own, data, choices, run)
        is_held |= is_new & _held_out(units, source.labels, data.val_fraction, is_held, is_trained)
    if is_held.all() or not is_held.any():
        what = f"groups of data.group_by={data.group_by}" if data.group_by else "images"
        is_declared = source.groups is not None and not data.group_by
        raise InputError(
            f"data.val_fraction is {data.val_fraction}, but each class has too few "
            f"{'patients or volumes' if is_declared else what} to hold out that share and train "
            "on the rest." + f"\n{_OTHER_GROUPS}" * is_declared
        )
    held_out = [*earlier.held_out, *map(name_of, np.flatnonzero(is_new & is_held).tolist())]
    is_a_store = source.layout and source.layout.format in stores.KINDS
    checked = np.linspace(0, len(source) - 1, CHECKED_ROWS, dtype=int) if is_a_store else ()
    rows = earlier.rows or {name_of(at): _hash_of_a_row(source, at) for at in map(int, checked)}
    train, val = (Subset(source, np.flatnonzero(side)) for side in (~is_held, is_held))
    sides = Sides(keys, held_out, np.union1d(earlier.trained_on, own[~is_held]), rows)
    return {"train": train, "val": val}, sides


def _units(
    source: Source, own: Hashes, data: DataConfig, choices: Choices, run: RunConfig
) -> Hashes:
    """Return the hash of each image's group: as the key says, or else as its file declares."""
    if data.group_by not in (None, "none"):
        return _hashes(groups_of(source, data.path, "train", choices, run))
    if data.group_by or source.groups is None:
        return own
    if len(unknown := np.flatnonzero(source.groups == NO_PATIENT)):
        raise InputError(
            f"{source.name(int(unknown[0]))} has no patient id, so data.val_fraction can't keep "
            f"each patient on one side.\n{_OTHER_GROUPS}"
        )
    return np.where(source.groups == ALONE, own, source.groups)


def groups_to_resample(
    source: Source, path: Location, split: Split, choices: Choices, run: RunConfig
) -> Hashes | None:
    """Return each image's group, as `divide` would keep it whole, or None if each stands alone."""
    if choices.group_by == "none":
        return None
    whole = source.whole_files if isinstance(source, Tiles) else source
    if choices.group_by:
        groups = _hashes(groups_of(source, path, split, choices, run))
    elif whole.groups is None and whole is source:
        return None
    else:
        groups = _hashes(map(whole.name, range(len(whole))))
        if whole.groups is not None:
            groups = np.where(np.isin(whole.groups, (ALONE, NO_PATIENT)), groups, whole.groups)
    return groups[source.file_of_each] if isinstance(source, Tiles) else groups


def refuse_shared_patients(train: Source, val: Source) -> None:
    """The message names a file, since no patient's id is kept."""
    train, val = (each.whole_files if isinstance(each, Tiles) else each for each in (train, val))
    if train.groups is None or val.groups is None:
        return
    is_shared = np.isin(val.groups, train.groups) & (val.groups % 2 == 1)
    if len(shared := np.unique(val.groups[is_shared])):
        example = val.name(int(is_shared.argmax()))
        problem = f"share {len(shared):,} of their patients, such as that of {example}"
        if shared.tolist() == [NO_PATIENT]:
            problem = f"may share patients, since files such as {example} have no patient id"
        raise InputError(
            f"data.path and data.val_path {problem}.\nDivide the patients between them. If the "
            "ids were anonymised, set data.group_by to a column, to folder or to none."
        )


def _applies(earlier: Sides, source: Source, own: Hashes, keys: dict[str, Any]) -> bool:
    """Whether a record is of these images and keys. If ignoring it would leak, this is an error."""
    places = (np.flatnonzero(own == each)[:1].tolist() for each in _hashes(earlier.rows))
    pairs = zip(places, earlier.rows.values(), strict=True)
    has_moved = any(_hash_of_a_row(source, at) != row for found, row in pairs for at in found)
    if has_moved and not earlier.is_inherited:
        raise InputError(
            "the rows of data.path have moved or changed, so the run can't tell which it has held "
            "out.\nAdd new rows only at the end, or begin a new run."
        )
    if has_moved or earlier.keys == keys:
        return not has_moved
    if earlier.is_inherited and np.isin(own, earlier.trained_on).any():
        same = " and ".join(f"data.{key}={value or 'null'}" for key, value in earlier.keys.items())
        raise InputError(
            f"the run in model.weights has trained on images that would be held out.\nSet {same}."
        )
    return False


def _hash_of_a_row(source: Source, index: int) -> str:
    (row,) = source.fetch([index])
    content = row.tobytes() if isinstance(row, np.ndarray) else row
    return hashlib.sha256(content).hexdigest()[:12] if isinstance(content, bytes) else ""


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
    """Return each image's group, or for tiles each file's. A column is read as labels would be."""
    source = source.whole_files if isinstance(source, Tiles) else source
    column, indices = choices.group_by, range(len(source))
    format_ = formats.format_of(path, split, choices)
    if column in ("folder", "file"):
        if format_ in (formats.USERS_OWN, formats.PUBLISHED):
            raise InputError(f"data.group_by is {column}, but the images of {path} are no files.")
        places = map(_placer(source, path, choices), indices)
        if column == "file":
            return [file for file, _ in places]
        has_folders = source.sharded or (source.layout and source.layout.image_per == "array")
        return [os.path.dirname(inner if has_folders else file) for file, inner in places]  # noqa: PTH120
    if "labels" not in formats.keys_of(format_):
        raise InputError(
            f"data.group_by is {column}, but {path} has no columns. Use folder or file."
        )
    try:
        found = open_source(
            path, split, choices._replace(labels=(str(column),), first_label=0), run
        )
    except InputError as error:
        raise InputError(str(error).replace("data.labels", "data.group_by")) from None
    found = found.whole_files if isinstance(found, Tiles) else found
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
