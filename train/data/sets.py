"""Opening a recipe's training and validation images, and making loaders for them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.state import user_code
from hpc.storage.runfolder import RunFolder
from pipelines.config import Backend
from pipelines.formats import Split, stores
from pipelines.loader import Loader
from pipelines.plan import BLOCK_SIZE, Plan, shuffled
from pipelines.reading import holding_out, staging
from pipelines.reading.staging import staged
from pipelines.rendering.finishing import Transform
from pipelines.stores.index import Index
from pipelines.stores.interface import Source
from pipelines.stores.subset import Subset, whole_of
from train.data import facts, recognition, scored_sets, settling, targets, view_backend
from train.data.facts import RunFacts
from train.data.scored_sets import ScoredSet
from train.data.splits import open_splits
from train.distributed.world import World
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True, kw_only=True)
class Data:
    recipe: TrainingRecipe
    backend: str
    train: Source
    val: Source | None
    new_indexes: dict[Split, Index]
    """The lists of images that the run folder does not have yet."""

    sides: holding_out.Sides | None = None
    sets: tuple[ScoredSet, ...] = ()
    """All that is scored. If there is a `val`, its set comes first."""

    @classmethod
    def open(
        cls, recipe: TrainingRecipe, *, scoring: bool, device: torch.device | None = None,
        as_begun: bool = False,
    ) -> "Data":  # fmt: skip
        """`device` is the model's, for which the backend is chosen. None is the CPU.

        The paths are read as they are now. With `as_begun`, a run's own lists and layouts are used.
        """
        splits = open_splits(recipe, scoring=scoring, as_begun=as_begun)
        train, val = splits.train, splits.val
        recipe = settling.measured(recipe, train)
        if recipe.train.supervised:
            scored_sets.check_labelled(recipe, "data.path", train)
            recipe = facts.attached(recipe, targets=targets.measure(train, recipe))
            train = _labelled_share(train, recipe)
        sets = [] if val is None else [scored_sets.of(recipe, train, val)]
        sets += map(scored_sets.open_named, recipe.for_each_set() if scoring else ())
        return cls(
            recipe=recipe,
            backend=view_backend.choose(recipe, device),
            train=train,
            val=val,
            new_indexes=splits.new_indexes,
            sides=splits.sides,
            sets=tuple(sets),
        )

    @classmethod
    def of_named_sets(cls, recipe: TrainingRecipe, device: torch.device) -> "Data":
        """Open `eval.sets` alone. A model that has seen no images yet is fitted to the first."""
        first = recipe.for_each_set()[0]
        with first.with_its_keys():
            source = open_splits(first, scoring=False).train
            if recipe.views.pixels.asked is None:
                recipe = replace(recipe, data=first.data)
            recipe = settling.measured(recipe, source)
        sets = tuple(map(scored_sets.open_named, recipe.for_each_set()))
        backend = view_backend.choose(recipe, device)
        return cls(
            recipe=recipe, backend=backend, train=source, val=None, new_indexes={}, sets=sets
        )

    @property
    def facts(self) -> RunFacts:
        recipe = self.recipe
        sources: dict[Split, Source | None] = {"train": self.train}
        sources["val"] = None if self.sides else self.val
        layouts = {split: source.layout for split, source in sources.items() if source}
        return RunFacts(
            layouts={split: x for split, x in layouts.items() if x and x.format in stores.KINDS},
            pixels=recipe.views.pixels,
            targets=recipe.train.targets,
            release=recipe.model.release,
            backend=self.backend,
            edition=recipe.train.edition,
            teacher=recipe.teacher,
        )

    def as_on_rank_zero(self, world: World) -> "Data":
        """Rank 0's facts hold for all, since the others may not see the run folder."""
        settled = world.from_rank_zero(self.facts)
        return replace(self, recipe=settled.applied_to(self.recipe)).with_backend(settled.backend)

    @property
    def outputs(self) -> Sequence[str]:
        """The classes, or else the names of what a supervised run predicts."""
        return self.recipe.train.targets.names or self.train.classes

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

        def copy_of(source: Source) -> Source:
            own = staging.stamp_of(source, world.rank, world.size)
            world.wait()
            return staged(source, folder, sum(world.from_all(own)))

        train, val = copy_of(self.train), self.val and copy_of(self.val)
        world.wait()
        sets = (x if x.name or not val else replace(x, train=train, val=val) for x in self.sets)
        return replace(self, train=train, val=val, sets=tuple(sets))

    def record(self, folder: RunFolder) -> None:
        """Write what the run needs to go on with the same data."""
        folder.measured.parent.mkdir(exist_ok=True)
        self.facts.write(folder, self.recipe.data.choices)
        if self.sides:
            self.sides.write(folder.sides)
        for split, index in self.new_indexes.items():
            index.copy_to(folder.index(split))
        if any(each.is_medical for each in self.sets):
            folder.medical.touch()
        recognition.record(folder, self.recipe, self.train)

    def staged_copies(self) -> list[str]:
        wholes = (whole_of(own) for own in (self.train, self.val) if own)
        return [*dict.fromkeys(each.path for each in wholes if isinstance(each, staging.Staged))]

    def plan(self) -> Plan:
        images, batch_size = len(self.train), self.recipe.train.batch_size
        if images < batch_size:
            raise InputError(
                f"train.batch_size is {batch_size}, but there are only {images} images to train on."
            )
        blocks = self.recipe.data.reads_blocks(sharded=self.train.sharded, images=images)
        plan = Plan(seed=self.recipe.run.seed, images=images, batch_size=batch_size)
        blocks |= bool(self.recipe.data.tile_size) and self.recipe.data.shuffle == "auto"
        chunks, shuffle = self.train.chunks, self.recipe.data.shuffle
        if chunks and chunks.lanes and shuffle != "global":
            lanes = min(chunks.lanes, batch_size)
            return replace(plan, chunk_starts=tuple(chunks.starts.tolist()), lanes=lanes)
        return replace(plan, block_size=BLOCK_SIZE if blocks else 1)

    def labels(self, indices: NDArray[np.int64]) -> torch.Tensor:
        """Return each image's class, or a row of its targets if they are not classes."""
        labels = self.train.labels[indices].astype(np.int64)
        return torch.from_numpy(labels if self._targets is None else self._targets[labels])

    @cached_property
    def _targets(self) -> targets.Table | None:
        kinds = self.recipe.train.targets
        if kinds.kind == "class":
            return None
        table = targets.table(self.train.classes, kinds)
        return (table - kinds.mean) / kinds.std if kinds.mean else table

    def identity(self) -> dict[str, str]:
        sources = {"the list of images": self.train, "the list of validation images": self.val}
        for each in (each for each in self.sets if each.name):
            sources[f"eval.sets.{each.name}.path"] = each.train
            sources[f"eval.sets.{each.name}.val_path"] = each.val
        read = [(each.images, each.labels) for each in self.facts.layouts.values()]
        return {"the arrays that are read": str(read)} | {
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
        config=recipe.views,
        backend=view_backend.choose(recipe, device),
        device=view_backend.rendering_device(recipe, device),
        threads=recipe.data.threads or threads,
        destination=device,
        transform=transform_of(recipe),
        first_edition=recipe.train.edition == 1,
    )


def transform_of(recipe: TrainingRecipe) -> Transform | None:
    name = recipe.views.transform
    return user_code.load("views.transform", name, recipe.run) if name else None


def _labelled_share(source: Source, recipe: TrainingRecipe) -> Source:
    """Take the same fraction of every class. A smaller fraction is a subset of a larger one."""
    fraction = recipe.train.label_fraction
    if fraction == 1 and source.labels.min() >= 0:
        return source
    mixed = shuffled(recipe.run.seed, 0, len(source))
    mixed = mixed[source.labels[mixed] >= 0]
    has_classes = recipe.train.targets.kind in ("class", "binary")
    classes = source.labels[mixed] * has_classes
    by_class = mixed[np.argsort(classes, kind="stable")]
    groups = np.split(by_class, np.cumsum(np.bincount(classes))[:-1])
    chosen = [group[: math.ceil(round(fraction * len(group), 6))] for group in groups]
    subset = Subset(source, np.sort(np.concatenate(chosen)))
    if len(unlabelled := np.flatnonzero(source.labels < 0)):
        subset.remarks = copy.deepcopy(source.remarks)
        example = source.name(int(unlabelled[0]))
        subset.remarks.leave_out("images, which have no label", example, len(unlabelled))
    return subset
