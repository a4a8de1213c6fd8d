"""Opening a recipe's training and validation images, and making loaders for them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder
from pipelines.config import Backend, Location
from pipelines.datasets.index import Index
from pipelines.formats import Split
from pipelines.loader import Loader
from pipelines.plan import BLOCK_SIZE, Plan, shuffled
from pipelines.reading.sources import FileSource, Source, Subset, open_source
from pipelines.reading.staging import staged
from train import view_backend
from train.architectures import released
from train.distributed.world import World
from train.recipe import TrainingRecipe

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Data:
    recipe: TrainingRecipe
    backend: str
    train: Source
    val: Source | None
    new_indexes: dict[Split, Index]
    """The lists of images that the run folder does not have yet."""

    @classmethod
    def open(
        cls, recipe: TrainingRecipe, *, scoring: bool, device: torch.device | None = None
    ) -> "Data":
        """`device` is the model's, for which the backend is chosen. None is the CPU."""
        backend = view_backend.choose(recipe, device)
        new_indexes: dict[Split, Index] = {}

        def opened(location: Location, split: Split) -> Source:
            kept = _kept_index(recipe, location, split)
            source = FileSource(kept) if kept else open_source(location, split)
            if isinstance(source, FileSource) and not kept:
                new_indexes[split] = source.index
            return source

        train = opened(recipe.data.path, "train")
        location = recipe.data.validation if scoring else None
        val = opened(location, "val") if location else None
        if val is not None or recipe.train.supervised:
            _check_labels(recipe, train, val)
        if recipe.train.supervised:
            train = _labelled_share(train, recipe.train.label_fraction, recipe.run.seed)
        return cls(recipe=recipe, backend=backend, train=train, val=val, new_indexes=new_indexes)

    def with_backend(self, backend: str) -> "Data":
        """Return the same images, with a recipe that names a backend for all of its loaders."""
        device = "auto" if backend == "opencv" else self.recipe.data.device
        named = replace(self.recipe.data, backend=cast(Backend, backend), device=device)
        return replace(self, backend=backend, recipe=replace(self.recipe, data=named))

    def on_this_node(self, world: World) -> "Data":
        """Copy the images to the node's disk, if `data.stage_dir` is set.

        This comes after the ranks have connected, because one node may take an hour longer than
        another.
        """
        if (folder := self.recipe.data.stage_folder()) is None:
            return self
        train, val = staged(self.train, folder), self.val and staged(self.val, folder)
        world.wait()
        return replace(self, train=train, val=val)

    def keep_indexes(self, folder: RunFolder) -> None:
        for split, index in self.new_indexes.items():
            index.copy_to(folder.index(split))

    def plan(self) -> Plan:
        images, batch_size = len(self.train), self.recipe.train.batch_size
        if images < batch_size:
            raise InputError(
                f"train.batch_size is {batch_size}, but there are only {images} images to train on."
            )
        blocks = self.recipe.data.reads_blocks(sharded=self.train.sharded, images=images)
        return Plan(
            seed=self.recipe.run.seed,
            images=images,
            batch_size=batch_size,
            block_size=BLOCK_SIZE if blocks else 1,
        )

    def labels(self, indices: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(self.train.labels[indices].astype(np.int64))

    def identity(self) -> dict[str, str]:
        sources = {"the list of images": self.train, "the list of validation images": self.val}
        return {
            name: f"{len(source)} files ({source.fingerprint()})" if source else "none"
            for name, source in sources.items()
        }

    def loader(self, source: Source, device: torch.device, threads: int) -> Loader:
        return loader_for(self.recipe, source, device, threads)


def loader_for(
    recipe: TrainingRecipe, source: Source, device: torch.device, threads: int
) -> Loader:
    """`device` is the model's, and `threads` the number of CPUs that the rank has."""
    return Loader(
        source=source,
        config=released.views_of(recipe),
        backend=view_backend.choose(recipe, device),
        device=view_backend.rendering_device(recipe, device),
        threads=recipe.data.threads or threads,
        destination=device,
    )


def renumbered(source: Source, known: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    """Return the known classes followed by any others, and the source's labels among those."""
    classes = list(dict.fromkeys([*known, *source.classes]))
    place = {name: number for number, name in enumerate(classes)}
    numbers = np.array([*(place[name] for name in source.classes), -1], np.int64)
    return classes, numbers[source.labels]


def _kept_index(recipe: TrainingRecipe, location: Location, split: Split) -> Index | None:
    """Return the run's own list of images. It has one from its first checkpoint on."""
    if not (isinstance(location, Path) and recipe.run.dir and recipe.has_checkpoint):
        return None
    file = RunFolder(recipe.run.dir).index(split)
    index = Index.read(file) if file.exists() else None
    return index if index and index.location == str(location) else None


def _check_labels(recipe: TrainingRecipe, train: Source, val: Source | None) -> None:
    for key, source in (("data.path", train), ("data.val_path", val)):
        if source is not None and not source.classes:
            raise recipe.no_labels(key, source.name(0))
    if val is not None and not set(val.classes) & set(train.classes):
        raise InputError(
            f"data.val_path has no class of data.path. It has {', '.join(val.classes[:3])}, "
            f"and data.path has {', '.join(train.classes[:3])}."
        )


def _labelled_share(source: Source, fraction: float, seed: int) -> Source:
    """Take the same fraction of every class. A smaller fraction is a subset of a larger one."""
    if fraction == 1 and source.labels.min() >= 0:
        return source
    mixed = shuffled(seed, 0, len(source))
    mixed = mixed[source.labels[mixed] >= 0]
    by_class = mixed[np.argsort(source.labels[mixed], kind="stable")]
    groups = np.split(by_class, np.cumsum(np.bincount(source.labels[mixed]))[:-1])
    chosen = [group[: math.ceil(round(fraction * len(group), 6))] for group in groups]
    return Subset(source, np.sort(np.concatenate(chosen)))
