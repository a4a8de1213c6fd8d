"""Knowing a run's own images again: at another path, and after their files have been written."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import InputError
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.config import Location
from pipelines.decoding import decoders
from pipelines.decoding.conversion import Content
from pipelines.decoding.images import BadImage
from pipelines.formats import Split
from pipelines.pixels import Pixels
from pipelines.reading.sources import of_index, open_source
from pipelines.reading.staging import as_staged
from pipelines.stores import storage
from pipelines.stores.files import FileSource
from pipelines.stores.index import Index
from pipelines.stores.interface import Source
from pipelines.stores.tiles.source import Tiles
from train.data.facts import read_facts
from train.settings.recipe import TrainingRecipe

FORMAT_VERSION = 2
"""Version 1 has one hash of a few images, and version 2 has a hash for each of many."""

_ANY = Pixels(as_stored=True)
"""Under these, a file is good however many images it holds."""

SAMPLED, SAMPLED_IN_CHUNKS, MOST_BYTES = 1024, 8, 2**28


def as_begun(recipe: TrainingRecipe, location: Location, split: Split) -> Source | None:
    """Open a path by the run's own layout or list of images, if it has one that fits."""
    kept = read_facts(recipe.run.dir, recipe)
    if kept and (layout := kept.layouts.get(split)) and isinstance(location, Path):
        return open_source(location, split, recipe.data.choices, layout=layout)
    if not (isinstance(location, Path) and (file := recipe.kept_index(split))):
        return None
    index, choices = Index.read(file), recipe.data.choices
    if index.is_of(location, choices):
        index.listed_ns = file.stat().st_mtime_ns
    elif not (split == "train" and index.move_to(location, choices)):
        return None
    return of_index(index)


def is_the_same(recipe: TrainingRecipe) -> bool:
    """Whether `data.path` has every image that the run has trained on, under the same label."""
    kept, file = as_begun(recipe, recipe.data.path, "train"), recipe.kept_index("train")
    if file and not (kept and _labelled_names(kept) <= _labelled_names(_as_it_is_now(recipe))):
        return False
    found = (kept or _as_it_is_now(recipe)).original()
    recorded = _recorded(recipe)
    if "images" in recorded:
        return len(found) == recorded["count"] and not _rewritten(recipe, found)
    if "train" in recorded:
        return _has_the_hash(found, recorded["train"])
    if not file:
        return False
    # A run with no record is compared with its original images, or else by their names alone.
    original = FileSource(Index.read(file))
    is_gone = not Path(original.shard_of(0) if original.sharded else original.name(0)).exists()
    return is_gone or _one_hash(original) == _one_hash(found)


def is_as_guessed(recipe: TrainingRecipe) -> bool:
    """Whether the recipe's keys give the images and labels that an earlier release had guessed."""
    now = _as_it_is_now(recipe)
    if file := recipe.kept_index("train"):
        return _labelled_names(FileSource(Index.read(file))) == _labelled_names(now)
    if recipe.data.first_label:  # It counted from 1 only where a count from 0 does not fit.
        without = replace(recipe, data=replace(recipe.data, first_label=None))
        with contextlib.suppress(InputError):
            if (layout := _as_it_is_now(without).layout) and layout.first_label == 0:
                return False
    return is_the_same(recipe)


def check_unchanged(recipe: TrainingRecipe, source: Source | None = None) -> None:
    """Refuse to go on with images that are not those that trained the checkpoint."""
    if "images" not in _recorded(recipe):
        _check_an_older_store(recipe, source)
        return
    source = source or as_begun(recipe, recipe.data.path, "train") or _as_it_is_now(recipe)
    source = source.original()
    if len(source) != (count := _recorded(recipe)["count"]):
        raise InputError(
            f"the run began with {count:,} images, and data.path now has {len(source):,}.\n"
            "Put the old ones back, or pass --force to go on with these."
        )
    if changed := _rewritten(recipe, source):
        raise InputError(
            f"{len(changed):,} sampled images have changed since the run began, such as "
            f"{changed[0]}.\nPut the old ones back, or pass --force to go on with these."
        )


def _check_an_older_store(recipe: TrainingRecipe, source: Source | None) -> None:
    """An earlier release recorded no layout, but only a hash of a few images."""
    recorded, data = _recorded(recipe).get("train"), recipe.data
    is_a_store = isinstance(data.path, Path) and not data.choices.is_users_own
    if not (recorded and is_a_store) or recipe.kept_index("train"):
        return
    if not _is_the_older_store(recipe, source or _as_it_is_now(recipe)):
        raise InputError(
            "data.path does not give the images and labels that the run began with.\nName them "
            "with data.images, data.axes, data.labels=none or data.split=none, or pass --force to "
            "go on with these."
        )


def _is_the_older_store(recipe: TrainingRecipe, source: Source) -> bool:
    """A supervised run may have trained on only some of the images, which the job compares."""
    assert recipe.run.dir
    learned = files.read_json(RunFolder(recipe.run.dir).learning) or {}
    listed = learned.get("settings", {}).get("data.path's list of images", source.fingerprint())
    is_as_listed = recipe.train.supervised or source.fingerprint() in listed
    return is_as_listed and _has_the_hash(source.original(), _recorded(recipe)["train"])


def record(folder: RunFolder, recipe: TrainingRecipe, source: Source) -> None:
    """A published set has a checksum, and a user's own Dataset may give another item each time."""
    is_files = isinstance(recipe.data.path, Path) and not recipe.data.choices.is_users_own
    if "images" in _recorded(recipe) or source.in_memory:
        return
    source = source.original()
    if not is_files:
        content: dict[str, Any] = {"train": _one_hash(source)}
    else:
        (first,) = source.fetch([0])
        size = first.nbytes if isinstance(first, np.ndarray) else len(_as_bytes(first))
        count = SAMPLED_IN_CHUNKS if source.chunks else min(SAMPLED, 2 + MOST_BYTES // (size + 1))
        content = {"count": len(source), "images": _hashes(source, _spread(source, count))}
    files.write_json(folder.sample, {"format_version": FORMAT_VERSION, **content})


def _rewritten(recipe: TrainingRecipe, source: Source) -> list[str]:
    """A file that was repaired does not count. Nor does one that is bad now: it is left out."""
    assert recipe.run.dir
    recorded = _recorded(recipe)
    now = _hashes(source, map(int, recorded["images"]))
    bad = {line["file"] for line in files.read_lines(RunFolder(recipe.run.dir).bad_files)}
    changed = (int(at) for at, found in now.items() if found != recorded["images"][at])
    return [
        source.name(at) for at in changed if source.name(at) not in bad and _is_good(source, at)
    ]


def _hashes(source: Source, indices: Iterable[int]) -> dict[str, str]:
    """Files that are missing are passed over, since reading would wait for them to come back."""
    chosen = list(indices)
    if isinstance(source, FileSource):
        file_of = source.shard_of if source.sharded else source.name
        chosen = [at for at in chosen if os.path.exists(file_of(at))]  # noqa: PTH110

    def hashed(run: range) -> list[tuple[str, str]]:
        contents = ((chosen[n], _as_bytes(source.fetch([chosen[n]])[0])) for n in run)
        return [(str(at), hashlib.sha256(each).hexdigest()[:12]) for at, each in contents if each]

    return dict(storage.in_parallel(hashed, len(chosen), threads=8))


def _is_good(source: Source, index: int) -> bool:
    (content,) = source.fetch([index])
    with contextlib.suppress(BadImage):
        return not isinstance(content, BadImage) and decoders.decode(content, _ANY).values.size > 0
    return False


def _labelled_names(source: Source) -> set[tuple[str, str | None]]:
    source = source.whole_files if isinstance(source, Tiles) else source
    classes = [*source.classes, None]
    return {
        (os.path.normpath(source.name(at)), classes[label])
        for at, label in enumerate(source.labels.tolist())
    }


def _as_it_is_now(recipe: TrainingRecipe) -> Source:
    return open_source(recipe.data.path, "train", recipe.choices_for("train"), recipe.run)


def _recorded(recipe: TrainingRecipe) -> dict[str, Any]:
    folder = recipe.run.dir
    return files.read_versioned(RunFolder(folder).sample, FORMAT_VERSION) if folder else {}


def _has_the_hash(source: Source, recorded: str) -> bool:
    """With `data.stage_dir`, version 1 has the hash of the copy, whose arrays are .npy files."""
    return any(_one_hash(source, form) == recorded for form in (_as_bytes, as_staged))


def _as_bytes(content: Content) -> bytes:
    if isinstance(content, BadImage):
        return b""
    return content if isinstance(content, bytes) else content.tobytes()


def _one_hash(source: Source, form: Callable[[Content], bytes] = _as_bytes) -> str:
    chosen = _spread(source, 2 if source.chunks else 32)
    contents = (form(source.fetch([index])[0]) for index in chosen)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _spread(source: Source, count: int) -> list[int]:
    return sorted({*np.linspace(0, len(source) - 1, count).astype(int).tolist()})
