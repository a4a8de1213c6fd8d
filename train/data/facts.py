"""What a run has measured on its data. It is kept, so that the model always gets the same input."""

from dataclasses import asdict, replace
from pathlib import Path

from hpc.settings.recipe import load
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.config import DataConfig, asked_of
from pipelines.pixels import Pixels, as_tuples
from train.settings.config import Targets
from train.settings.recipe import TrainingRecipe

FORMAT_VERSION = 1


def load_recipe(name: str, overrides: list[str]) -> TrainingRecipe:
    loaded = load(name, overrides)
    assert isinstance(loaded, TrainingRecipe)
    return with_kept(loaded)


def attached(
    recipe: TrainingRecipe, pixels: Pixels | None = None, targets: Targets | None = None
) -> TrainingRecipe:
    views = replace(recipe.views, pixels=pixels or recipe.views.pixels)
    train = replace(recipe.train, targets=targets or recipe.train.targets)
    return replace(recipe, views=views, train=train)


def with_kept(recipe: TrainingRecipe) -> TrainingRecipe:
    """Attach what the recipe's run has kept. It keeps that from its first checkpoint on."""
    if recipe.views.pixels.asked is not None or not (recipe.run.dir and recipe.has_checkpoint):
        return recipe
    if found := _read(recipe.run.dir):
        return attached(recipe, *found)
    # The run began when every image was read as an 8-bit photo.
    was_possible = (
        "auto" not in (recipe.views.mean, recipe.views.std) and recipe.views.kind != "none"
    )
    asked = asked_of(DataConfig(), recipe.views) if was_possible else ""
    return attached(recipe, Pixels(kind="photos-1", asked=asked), Targets(asked="auto"))


def of_first_weights(recipe: TrainingRecipe) -> Pixels | None:
    """Return what was measured by the run that this one starts from."""
    weights = recipe.model.weights
    found = _read(RunFolder(weights).as_trained().path) if isinstance(weights, Path) else None
    return found[0] if found else None


def record(folder: RunFolder, recipe: TrainingRecipe) -> None:
    content = {"pixels": asdict(recipe.views.pixels), "targets": asdict(recipe.train.targets)}
    folder.measured.parent.mkdir(exist_ok=True)
    files.write_json(folder.measured, {"format_version": FORMAT_VERSION, **content})


def _read(run: Path) -> tuple[Pixels, Targets] | None:
    stored = files.read_versioned(RunFolder(run).measured, FORMAT_VERSION) if run.is_dir() else {}
    if not stored:
        return None
    pixels, targets = (
        {name: as_tuples(value) for name, value in stored[part].items()}
        for part in ("pixels", "targets")
    )
    return files.to_dataclass(Pixels, pixels), files.to_dataclass(Targets, targets)
