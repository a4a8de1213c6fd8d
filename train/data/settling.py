"""Settling how a run's images become its model's input."""

from dataclasses import replace
from pathlib import Path

from hpc.storage.runfolder import RunFolder
from pipelines.config import asked_of
from pipelines.pixels import Pixels
from pipelines.reading import measuring
from pipelines.stores.interface import Source
from train.data import facts
from train.encoders import released
from train.encoders.libraries import adapter_for
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe


def measured(recipe: TrainingRecipe, source: Source) -> TrainingRecipe:
    """Attach what the images are like: as the run has kept it, or else as measured on `source`."""
    recipe, views = facts.with_kept(recipe), recipe.views
    if recipe.views.pixels.asked == asked_of(recipe.data, views):
        return recipe
    pixels, release = measuring.measure(source, recipe.data, views), recipe.model.release
    weights = recipe.model.weights
    first = RunFolder(weights).as_trained().path if isinstance(weights, Path) else None
    if earlier := facts.read_facts(first, recipe):
        pixels, release = _on_the_scale_of(earlier.pixels, pixels), release or earlier.release
    release = release or _release_of(recipe.model)
    if pixels.are_photos:
        mean, std = (() if isinstance(each, str) else each for each in (views.mean, views.std))
        release = replace(release, mean=[*(mean or release.mean)], std=[*(std or release.std)])
    return facts.attached(recipe, facts.with_statistics_of(release, pixels), release=release)


def _on_the_scale_of(earlier: Pixels, pixels: Pixels) -> Pixels:
    """An encoder that goes on from another run needs its input on that run's scale."""
    is_alike = (earlier.dtype, earlier.bands) == (pixels.dtype, pixels.bands)
    if not (earlier.mean and is_alike and pixels.asked in (earlier.asked, "{}")):
        return pixels
    if earlier.are_photos:
        return replace(pixels, mean=earlier.mean, std=earlier.std)
    limits = earlier.limits or (pixels.limits and measuring.limits_around(earlier.range))
    return replace(earlier, asked=pixels.asked, limits=limits)


def _release_of(model: ModelConfig) -> Release:
    """Published weights come with the statistics that they expect, and so does a name for them."""
    first = model.first_weights
    name = first if isinstance(first, str) else model.backbone * model.names_a_release
    if not name:
        return Release(backbone=model.backbone)
    with released.fetching(name):
        return adapter_for(model.backbone if model.library.has_a_config else name).describe(
            name, model
        )
