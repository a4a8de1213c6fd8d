"""Settling how a run's images become its model's input."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.config import asked_of
from pipelines.pixels import Pixels
from pipelines.reading import measuring, outliers
from pipelines.reading.holding_out import Sides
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
        return facts.attached(recipe, release=recipe.model.release or _release_of(recipe))
    pixels, release = measuring.measure(source, recipe.data, views), recipe.model.release
    if earlier := facts.read_facts(_run_of(recipe.model.weights), recipe):
        pixels, release = _on_the_scale_of(earlier.pixels, pixels), release or earlier.release
    elif exported := _about_an_export(recipe.model.weights).get("pixels"):
        pixels = _on_the_scale_of(facts.pixels_from(exported), pixels)
    release = release or _release_of(recipe)
    if pixels.are_photos:
        mean, std = (() if isinstance(each, str) else each for each in (views.mean, views.std))
        release = replace(release, mean=[*(mean or release.mean)], std=[*(std or release.std)])
    return facts.attached(recipe, facts.with_statistics_of(release, pixels), release=release)


def sides_of(recipe: TrainingRecipe) -> Sides | None:
    """Return what the run has held out, or else what the run has that it starts from."""
    own, weights = recipe.run.dir, recipe.model.weights
    if own and (sides := Sides.read(RunFolder(own).sides, is_inherited=False)):
        return sides
    run = isinstance(weights, Path) and (RunFolder.holding(weights) or [RunFolder(weights)])[0]
    return Sides.read(run.sides, is_inherited=True) if run and run.path.is_dir() else None


def _run_of(weights: object) -> Path | None:
    """Return the records that go with first weights, if those are a run or a checkpoint of one."""
    if not isinstance(weights, Path):
        return None
    run, step = RunFolder.holding(weights) or (RunFolder(weights), None)
    return run.as_trained(step).path


def _about_an_export(weights: object) -> dict[str, Any]:
    """Another program may have left a file of that name."""
    about = isinstance(weights, Path) and files.read_json(description_of(weights))
    return about if isinstance(about, dict) and "preprocessing" in about else {}


def description_of(export: Path) -> Path:
    """Return the file that says how to build and feed an exported model."""
    return export / "simclr-hpc.json" if export.is_dir() else Path(f"{export}.json")


def _on_the_scale_of(earlier: Pixels, pixels: Pixels) -> Pixels:
    """An encoder that goes on from another run needs its input on that run's scale."""
    is_alike = (earlier.dtype, earlier.bands) == (pixels.dtype, pixels.bands)
    if not (earlier.mean and is_alike and pixels.asked in (earlier.asked, "{}")):
        return pixels
    if earlier.are_photos:
        return replace(pixels, mean=earlier.mean, std=earlier.std)
    limits = earlier.limits or (pixels.limits and outliers.limits_around(earlier.range))
    return replace(earlier, asked=pixels.asked, limits=limits)


def _release_of(recipe: TrainingRecipe) -> Release:
    """An export passes on the sizes of its own run. An older one has none."""
    release = _as_published(recipe.model)
    if about := _about_an_export(recipe.model.weights):
        return replace(release, **about.get("release", dict.fromkeys(Release.SIZES)))
    return replace(release, built_size=release.built_size or recipe.views.size)


def _as_published(model: ModelConfig) -> Release:
    """Published weights come with the statistics that they expect, and so does a name for them."""
    first = model.first_weights
    name = first if isinstance(first, str) else model.backbone * model.names_a_release
    if not name:
        return Release(backbone=model.backbone)
    with released.fetching(name):
        return adapter_for(model.backbone if model.library.has_a_config else name).describe(
            name, model
        )
