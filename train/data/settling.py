"""Settling how a run's images become its model's input."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.config import ViewsConfig, asked_of
from pipelines.pixels import Pixels
from pipelines.reading import measuring, outliers
from pipelines.reading.holding_out import Sides
from pipelines.rendering.views import statistics
from pipelines.stores.interface import Source
from train.data import facts, named_models
from train.encoders import released
from train.encoders.libraries import adapter_for
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe
from train.settings.teacher import FixedTeacher


def measured(recipe: TrainingRecipe, source: Source) -> TrainingRecipe:
    """Attach what the images are like: as the run has kept it, or else as measured on `source`."""
    recipe = _with_pixels(facts.with_kept(recipe), source)
    if recipe.teacher or not recipe.teacher_name:
        return recipe
    try:
        return replace(recipe, teacher=_teacher_of(recipe.teacher_name, recipe.views))
    except InputError as error:
        raise type(error)(f"method.teacher: {error}") from None


def _with_pixels(recipe: TrainingRecipe, source: Source) -> TrainingRecipe:
    views = recipe.views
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


def _teacher_of(name: str, student: ViewsConfig) -> FixedTeacher:
    """A teacher of photos is fitted to other bands as first weights are, and gets the student's."""
    run, step = RunFolder.holding(Path(name)) or (None, None)
    found = named_models.named(str(run.path) if run else name, [], step)
    own = found.settings
    if not (found.folder or own.model.first_weights):
        raise InputError(
            f"{name} has no trained weights. Name a released model, a run or an export."
        )
    release = own.model.release or _release_of(own)
    own = facts.attached(own, facts.with_statistics_of(release, own.views.pixels), release=release)
    if {own.views.kind, student.kind} & {"foveated", "none"}:
        raise InputError("both it and the student must take crops, as views.kind=simclr gives.")
    pixels, theirs = own.views.pixels, student.pixels
    reads = [(each.kind, each.dtype, each.channels, each.per_image) for each in (pixels, theirs)]
    if not pixels.are_photos and reads[0] != reads[1]:
        raise InputError(
            f"{name} takes the bands {list(pixels.channels)} of {pixels}, and this run "
            f"{list(theirs.channels)} of {theirs}.\nSet the same data.channels and data.range."
        )
    shown = student if pixels.are_photos and not theirs.are_photos else own.views
    mean, std = (tuple(x / 255 for x in each) for each in statistics(shown))
    return FixedTeacher(
        name=name,
        model=replace(own.model, weights_part=None) if found.folder else own.model,
        size=own.views.scored.size,
        pixels=replace(shown.pixels, mean=mean, std=std),
        run=Path(name) if found.folder else None,
        network=own.eval.network,
    )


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
