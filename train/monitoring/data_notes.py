"""Telling the user how their data is read, what is left out, and which settings can't apply."""

import logging
import shlex

from pipelines.config import ViewsConfig
from pipelines.formats import Split
from pipelines.reading import measuring
from pipelines.stores.interface import Source
from pipelines.stores.tiles.source import Tiles
from train.data import targets
from train.data.scored_sets import ScoredSet
from train.data.sets import Data
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def tell(data: Data) -> None:
    views, pixels = data.recipe.views, data.recipe.views.pixels
    tell_of("data.path", data.train, views)
    if data.sides:
        whole = data.train.whole_files if isinstance(data.train, Tiles) else data.train
        groups = data.recipe.data.group_by or "patient or volume" * (whole.groups is not None)
        by = f", by {groups}" * (groups not in ("", "none"))
        what = "images" if whole is data.train else "files"
        log.info(f"data.val_fraction holds out {len(data.sides.held_out):,} more {what}{by}.")
    elif data.val is not None:
        tell_of("data.val_path", data.val, views, "val")
    for each in (each for each in data.sets if each.name):
        tell_of_a_set(each, data.recipe)
    if not pixels.are_photos:
        taken = f", of which the model gets {pixels.count}" * (pixels.count != pixels.bands)
        log.info(f"The data is {pixels}{taken}.")
    if data.recipe.train.targets.names:
        log.info(targets.in_a_sentence(data.recipe.train.targets))
    if data.recipe.kept_index("train") and "train" not in data.new_indexes:
        log.info(
            "The run keeps the list of images and labels that it began with. To list them again, "
            "pass data.path with --force."
        )
    for sentence in dict.fromkeys(map(_without_effect, views.by_group().values())):
        if sentence:
            log.info(sentence)
    if data.train.chunks and data.train.chunks.lanes:
        if data.recipe.data.shuffle == "global":
            log.warning("data.shuffle=global reads a whole chunk of this store for each image.")
        else:
            log.info(f"Each batch draws on {data.plan().lanes} of the store's chunks.")


def tell_of_a_set(scored: ScoredSet, recipe: TrainingRecipe) -> None:
    key, own = f"eval.sets.{scored.name}", scored.as_shown(recipe).views
    is_held_out = recipe.eval.sets[scored.name].val_fraction
    tell_of(key, scored.val, own, "train" if is_held_out else "val", section=key)
    scaled = f" It is measured apart, as {scored.pixels}." if scored.pixels else ""
    log.info(f"{key} has {len(scored.val):,} images to score, as {scored.targets.kind}.{scaled}")


def tell_of(
    key: str, source: Source, views: ViewsConfig, split: Split = "train", section: str = "data"
) -> None:
    if source.layout:
        keys = (section + each.removeprefix("data") for each in source.layout.as_keys(split))
        log.info(f"{key} is read as {shlex.join(keys)}")
    if isinstance(source, Tiles):
        some = f" An epoch takes {len(source):,} of them." * (len(source) < source.tiles)
        files = f"{len(source.chosen):,} file{'s' * (len(source.chosen) > 1)}"
        log.info(f"{key} has {source.tiles:,} tiles in {files}.{some}")
    for sentence in source.remarks.sentences():
        log.info(f"{key}: {sentence}")
    if not source.in_memory:
        for sentence in measuring.warnings_about(source, views.pixels):
            log.warning(f"{key}: {sentence}")


def _without_effect(views: ViewsConfig) -> str | None:
    if views.kind != "simclr" or views.channels == 3:
        return None
    is_jittered = any(views.color_jitter[2:]) and views.color_strength and views.color_probability
    keys = ["the saturation and hue of views.color_jitter"] * bool(is_jittered)
    keys += ["views.gray_probability"] * bool(views.gray_probability)
    if not keys:
        return None
    return (
        f"Three channels are needed for {', and for '.join(keys)}. With {views.channels}, only "
        "brightness and contrast vary."
    )
