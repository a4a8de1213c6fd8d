"""The sets that a model is scored on: that of `data.val_path`, and each of `eval.sets`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.state import metric_names
from pipelines.config import asked_of
from pipelines.formats import Split
from pipelines.pixels import Pixels
from pipelines.reading import holding_out, label_masks, measuring
from pipelines.reading.label_masks import Masks
from pipelines.stores.interface import Source
from train.data import facts, targets
from train.data.splits import Splits, open_splits
from train.settings.config import Targets
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True, kw_only=True)
class ScoredSet:
    name: str
    """The set of `data.val_path` has the name ""."""

    paths: tuple[str, str]
    train: Source
    """The probes learn from these images."""

    val: Source
    targets: Targets
    groups: NDArray[np.uint64] | None
    """Each validation image's group, such as its patient or its slide."""

    masks: dict[Split, Masks]
    pixels: Pixels | None = None
    """How its images become the model's input, if they are unlike the run's own."""

    @property
    def is_medical(self) -> bool:
        return self.train.is_medical or self.val.is_medical

    def has_label(self, split: Split) -> NDArray[np.bool_]:
        source = self.train if split == "train" else self.val
        return self.masks[split].present if self.masks else source.labels >= 0

    def as_shown(self, recipe: TrainingRecipe) -> TrainingRecipe:
        """Return the run's recipe for this set's views. With masks, they show the whole image."""
        if self.masks:
            recipe = replace(recipe, views=replace(recipe.views, eval_crop="whole"))
        if self.pixels and not self.pixels.are_photos:
            recipe = replace(recipe, data=replace(recipe.data, backend="opencv", device="auto"))
        return facts.attached(recipe, self.pixels)


def of(recipe: TrainingRecipe, train: Source, val: Source) -> ScoredSet:
    """Let the labels of a recipe's data decide its task."""
    data = recipe.data
    assert data.validation
    read_as: dict[Split, Split] = {"train": "train", "val": "train" if data.val_fraction else "val"}
    paths, sources = {"train": data.path, "val": data.validation}, {"train": train, "val": val}
    where = {x: (paths[x], own, recipe.choices_for(own), recipe.run) for x, own in read_as.items()}
    masks: dict[Split, Masks] = {}
    if recipe.scores_masks(has_classes=len(train.classes) > 1):
        if recipe.views.kind in ("foveated", "none"):
            raise InputError(f"masks can't be scored with views.kind={recipe.views.kind}.")
        pairs = [(sources[x], label_masks.of(sources[x], *where[x])) for x in read_as]
        settled = label_masks.settled(pairs, data.ignore_label, recipe.views.pixels)
        masks = dict(zip(read_as, settled, strict=True))
    elif data.ignore_label:
        raise InputError("data.ignore_label has no effect, unless train.target is masks.")
    return ScoredSet(
        name=recipe.set_name,
        paths=(str(data.path), str(data.validation)),
        train=train,
        val=val,
        targets=Targets(kind="masks") if masks else _targets(recipe, train, val),
        groups=holding_out.groups_to_resample(val, *where["val"]),
        masks=masks,
    )


def open_named(recipe: TrainingRecipe) -> ScoredSet:
    """Open the set of a recipe from `for_each_set`, which has the run's pixels."""
    with recipe.with_its_keys():
        splits = open_splits(recipe, scoring=True)
        assert splits.val is not None
        pixels = _own_pixels(recipe, splits)
        found = of(facts.attached(recipe, pixels), splits.train, splits.val)
        return replace(found, pixels=pixels)


def check_best(recipe: TrainingRecipe, sets: Sequence[ScoredSet]) -> None:
    name, _, metric = (recipe.eval.best or "auto").rpartition("/")
    for each in (each for each in sets if each.name == name and metric != "auto"):
        by_its_head = recipe.train.supervised and not name
        known = metric_names.of_task(each.targets.kind, recipe.eval.shots, by_its_head=by_its_head)
        if metric not in known:
            raise InputError(
                f"eval.best is {recipe.eval.best}, but that set's scores are {', '.join(known)}."
            )


def check_labelled(recipe: TrainingRecipe, key: str, source: Source) -> None:
    if not source.classes:
        raise recipe.no_labels(key, source.remarks.why_unlabelled(source.name(0)))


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


def _own_pixels(recipe: TrainingRecipe, splits: Splits) -> Pixels | None:
    """Images like the run's are scaled as those were. Others are measured, as for `embed`."""
    data, views, run = recipe.data, recipe.views, recipe.views.pixels
    if not measuring.needs_values(data) or asked_of(data, views) == run.asked:
        own = measuring.kind_of(splits.train, data, views)
        is_alike = (own.dtype, own.bands) == (run.dtype, run.bands)
        if is_alike or (own.are_photos and run.are_photos):
            return None
    own = facts.with_statistics_of(
        recipe.model.release, measuring.measure(splits.train, data, views)
    )
    if own.count != run.count:
        raise InputError(
            f"the model takes {run.count} channels, and data.path has {own}.\n"
            f"Set data.channels to {run.count} of those bands. One may be repeated."
        )
    return own


def _targets(recipe: TrainingRecipe, train: Source, val: Source) -> Targets:
    check_labelled(recipe, "data.path", train)
    check_labelled(recipe, "data.val_path", val)
    found = recipe.train.targets
    if not recipe.needs_labels and (recipe.set_name or not recipe.choices_for("train").as_stored):
        found = targets.measure(train, recipe)
    if found.kind != "class":
        values = targets.table(val.classes, found)
        if found.kind == "regression":
            targets.refuse_strays(val, values)
    elif len(train.classes) == 1:
        raise recipe.one_class(train.classes[0])
    classes = renumbered(val, train.classes)[0]
    has_strangers = len(classes) > len(train.classes)
    has_only_strangers = len(classes) == len(train.classes) + len(val.classes)
    if (found.kind == "class" and has_only_strangers) or (found.kind == "binary" and has_strangers):
        raise InputError(
            f"data.val_path has {'no class of' if has_only_strangers else 'other labels than'} "
            f"data.path. It has {', '.join(val.classes[:3])}, "
            f"and data.path has {', '.join(train.classes[:3])}."
        )
    return found
