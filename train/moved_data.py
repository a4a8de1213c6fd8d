"""Recognising a run's own images at another path, as in a copy that a colleague has made."""

import hashlib
from pathlib import Path

import numpy as np

from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.config import Location
from pipelines.datasets.index import Index
from pipelines.formats import Split
from pipelines.reading.images import BadImage
from pipelines.reading.sources import FileSource, Source, Subset, open_source
from train.recipe import TrainingRecipe

FORMAT_VERSION = 1
SAMPLED = 32


def kept_source(recipe: TrainingRecipe, location: Location, split: Split) -> FileSource | None:
    """Return the run's own list of images, if it is of this location or of the same images."""
    if not (isinstance(location, Path) and (file := recipe.kept_index(split))):
        return None
    index = Index.read(file)
    if index.is_of(location, recipe.data.choices):
        index.listed_ns = file.stat().st_mtime_ns
        return FileSource(index)
    if not index.move_to(location, recipe.data.choices):
        return None
    source = FileSource(index)
    names = {source.shard_of(at) if source.sharded else source.name(at) for at in _chosen(source)}
    is_there = 2 * sum(Path(name).exists() for name in names) > len(names)
    return source if is_there and _has_the_runs_images(recipe, source, split, file) else None


def is_the_same(recipe: TrainingRecipe) -> bool:
    """Whether `data.path` has the images that the run has trained on."""
    path = recipe.data.path
    if recipe.kept_index("train"):
        return kept_source(recipe, path, "train") is not None
    recorded = _recorded(recipe).get("train")
    return bool(recorded) and recorded == _digest(
        open_source(path, "train", recipe.data.choices, recipe.run)
    )


def record(folder: RunFolder, sources: dict[str, Source | None], *, anew: bool) -> None:
    stored = {} if anew else files.read_versioned(folder.sample, FORMAT_VERSION)
    new = {split: _digest(own) for split, own in sources.items() if own and split not in stored}
    if new:
        files.write_json(folder.sample, stored | new | {"format_version": FORMAT_VERSION})


def _has_the_runs_images(recipe: TrainingRecipe, source: Source, split: Split, file: Path) -> bool:
    """An older run has no record. It is compared with the original, or else by its names alone."""
    if recorded := _recorded(recipe).get(split):
        return bool(recorded == _digest(source))
    original = FileSource(Index.read(file))
    is_gone = not Path(original.shard_of(0) if original.sharded else original.name(0)).exists()
    return is_gone or _digest(original) == _digest(source)


def _recorded(recipe: TrainingRecipe) -> dict[str, str]:
    folder = recipe.run.dir
    return files.read_versioned(RunFolder(folder).sample, FORMAT_VERSION) if folder else {}


def _digest(source: Source) -> str:
    source = source.whole if isinstance(source, Subset) else source
    digest = hashlib.sha256()
    for index in _chosen(source):
        (content,) = source.fetch([index])
        if not isinstance(content, BadImage):
            digest.update(content if isinstance(content, bytes) else content.tobytes())
    return digest.hexdigest()[:16]


def _chosen(source: Source) -> list[int]:
    """In a chunked store, each image costs a chunk."""
    count = 2 if source.chunks else SAMPLED
    return sorted({*np.linspace(0, len(source) - 1, count).astype(int).tolist()})
