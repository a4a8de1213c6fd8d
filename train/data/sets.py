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
from pipelines.config import Backend, Location
from pipelines.formats import Split, stores
from pipelines.loader import Loader
from pipelines.plan import BLOCK_SIZE, Plan, shuffled
from pipelines.reading import holding_out, staging
from pipelines.reading.sources import open_source
from pipelines.reading.staging import staged
from pipelines.rendering.finishing import Transform
from pipelines.stores.index import Index
from pipelines.stores.interface import Source
from pipelines.stores.subset import Subset, whole_of
from pipelines.stores.tiles.listed import UNREADABLE
from pipelines.stores.tiles.source import Tiles
from train.data import facts, recognition, settling, targets, view_backend
from train.data.facts import RunFacts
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

    @classmethod
    def open(
        cls, recipe: TrainingRecipe, *, scoring: bool, device: torch.device | None = None,
        as_begun: bool = False,
    ) -> "Data":  # fmt: skip
        """`device` is the model's, for which the backend is chosen. None is the CPU.

        The paths are read as they are now. With `as_begun`, a run's own lists and layouts are used.
        """
        new_indexes: dict[Split, Index] = {}

        def opened(location: Location, split: Split) -> Source:
            kept = recognition.as_begun(recipe, location, split) if as_begun else None
            source = kept or open_source(location, split, recipe.choices_for(split), recipe.run)
            if isinstance(source, Tiles):
                _check_readable(source, location, recipe)
            if source.files and not kept:
                new_indexes[split] = source.files.index
            return source

        train, val, sides = opened(recipe.data.path, "train"), None, None
        if recipe.data.val_fraction:
            choices, earlier = recipe.choices_for("train"), settling.sides_of(recipe)
            parts, sides = holding_out.divide(train, recipe.data, choices, recipe.run, earlier)
            train, val = parts["train"], parts["val"] if scoring else None
        elif scoring and (location := recipe.data.validation):
            val = opened(location, "val")
            _check_the_two_paths(recipe, train, val)
        recipe = settling.measured(recipe, train)
        if val is not None or recipe.train.supervised:
            _check_labelled(recipe, train, val)
        if recipe.train.supervised:
            recipe = facts.attached(recipe, targets=targets.measure(train, recipe))
            train = _labelled_share(train, recipe)
        if val is not None:
            _check_comparable(recipe, train, val)
        backend = view_backend.choose(recipe, device)
        return cls(
            recipe=recipe,
            backend=backend,
            train=train,
            val=val,
            new_indexes=new_indexes,
            sides=sides,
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
        return replace(self, train=train, val=val)

    def record(self, folder: RunFolder) -> None:
        """Write what the run needs to go on with the same data."""
        folder.measured.parent.mkdir(exist_ok=True)
        self.facts.write(folder, self.recipe.data.choices)
        if self.sides:
            self.sides.write(folder.sides)
        for split, index in self.new_indexes.items():
            index.copy_to(folder.index(split))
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


def renumbered(source: Source, known: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    """Return the known classes followed by any others, and the source's labels among those."""
    exact = set(known)
    by_number = {int(name): name for name in known if name.isdecimal()}  # 7 is the folder 07.
    own = [
        by_number.get(int(name), name) if name.isdecimal() and name not in exact else name
        for name in source.classes
    ]
    classes = list(dict.fromkeys([*known, *own]))
    place = {name: number for number, name in enumerate(classes)}
    numbers = np.array([*(place[name] for name in own), -1], np.int64)
    return classes, numbers[source.labels]


def _check_readable(source: Tiles, location: Location, recipe: TrainingRecipe) -> None:
    """A file that can't be opened has no tiles, and so would never count as bad later."""
    if source.unreadable > recipe.data.max_bad_fraction:
        example = source.remarks.left_out[UNREADABLE]["example"]
        raise InputError(
            f"{source.unreadable:.0%} of the files of {location} are bad, such as {example}.\n"
            "Repair them, or raise data.max_bad_fraction."
        )


def _check_labelled(recipe: TrainingRecipe, train: Source, val: Source | None) -> None:
    for key, source in (("data.path", train), ("data.val_path", val)):
        if source is not None and not source.classes:
            raise recipe.no_labels(key, source.remarks.why_unlabelled(source.name(0)))


def _check_the_two_paths(recipe: TrainingRecipe, train: Source, val: Source) -> None:
    data = recipe.data
    firsts = {each.layout.first_label for each in (train, val) if each.layout}
    if firsts >= {0, 1}:
        raise InputError(
            "the labels of one path count from 1, and those of the other may count from 0.\n"
            "Set data.first_label to 1 or to 0."
        )
    if not data.group_by:
        holding_out.refuse_shared_patients(train, val)
    elif data.group_by != "none" and data.val_path:
        trained, scored = (
            {*holding_out.groups_of(source, path, split, recipe.choices_for(split), recipe.run)}
            for split, source, path in zip(
                facts.SPLITS, (train, val), (data.path, data.val_path), strict=True
            )
        )
        if shared := sorted(trained & scored):
            raise InputError(
                f"data.path and data.val_path share {len(shared):,} of the groups of "
                f"data.group_by={data.group_by}, such as {shared[0] or 'the top folder'}.\n"
                "Divide the groups between them, or let data.val_fraction do so."
            )


def _check_comparable(recipe: TrainingRecipe, train: Source, val: Source) -> None:
    if not (recipe.train.supervised or recipe.choices_for("train").as_stored):
        targets.check_that_they_are_classes(train, recipe)
    kind, classes = recipe.train.targets.kind, renumbered(val, train.classes)[0]
    if kind != "class":
        values = targets.table(val.classes, recipe.train.targets)
        if kind == "regression":
            targets.refuse_strays(val, values)
    elif len(train.classes) == 1:
        raise recipe.one_class(train.classes[0])
    has_strangers = len(classes) > len(train.classes)
    has_only_strangers = len(classes) == len(train.classes) + len(val.classes)
    if (kind == "class" and has_only_strangers) or (kind == "binary" and has_strangers):
        raise InputError(
            f"data.val_path has {'no class of' if has_only_strangers else 'other labels than'} "
            f"data.path. It has {', '.join(val.classes[:3])}, "
            f"and data.path has {', '.join(train.classes[:3])}."
        )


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
