"""Opening a set's training and validation images, which must have no group in common."""

from dataclasses import dataclass

from hpc.errors import InputError
from pipelines.config import Location
from pipelines.formats import Split
from pipelines.reading import holding_out
from pipelines.reading.sources import open_source
from pipelines.stores.index import Index
from pipelines.stores.interface import Source
from pipelines.stores.tiles.listed import UNREADABLE
from pipelines.stores.tiles.source import Tiles
from train.data import facts, recognition, settling
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True)
class Splits:
    train: Source
    val: Source | None
    new_indexes: dict[Split, Index]
    sides: holding_out.Sides | None


def open_splits(recipe: TrainingRecipe, *, scoring: bool, as_begun: bool = False) -> Splits:
    """With `as_begun`, a run's own lists and layouts are used."""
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
        choices = recipe.choices_for("train")
        earlier = None if recipe.set_name else settling.sides_of(recipe)
        parts, sides = holding_out.divide(train, recipe.data, choices, recipe.run, earlier)
        train, val = parts["train"], parts["val"] if scoring else None
    elif scoring and (location := recipe.data.validation):
        val = opened(location, "val")
        _check_the_two_paths(recipe, train, val)
    return Splits(train, val, new_indexes, sides)


def _check_readable(source: Tiles, location: Location, recipe: TrainingRecipe) -> None:
    """A file that can't be opened has no tiles, and so would never count as bad later."""
    if source.unreadable > recipe.data.max_bad_fraction:
        example = source.remarks.left_out[UNREADABLE]["example"]
        raise InputError(
            f"{source.unreadable:.0%} of the files of {location} are bad, such as {example}.\n"
            "Repair them, or raise data.max_bad_fraction."
        )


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
