"""All that a run decides at its start. Rank 0 settles it once, and the run folder keeps it.

So the model always gets the same input: after a requeue, and in every command that reads the run.
"""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from hpc.settings import schema
from hpc.settings.recipe import load
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.choices import Choices
from pipelines.config import DataConfig, asked_of
from pipelines.formats import Layout, Split
from pipelines.pixels import Pixels, as_tuples
from train.settings.config import Targets
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe
from train.settings.teacher import FixedTeacher

FORMAT_VERSION = 1
SPLITS: tuple[Split, ...] = ("train", "val")
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    layouts: dict[Split, Layout]
    """How each store is read. A set of image files has its index instead."""

    pixels: Pixels
    targets: Targets
    release: Release | None
    backend: str
    """What renders the views. Backends round differently, so a run keeps its first one."""

    edition: int
    teacher: FixedTeacher | None

    def applied_to(self, recipe: TrainingRecipe) -> TrainingRecipe:
        train = replace(recipe.train, edition=self.edition)
        recipe = replace(recipe, train=train, teacher=self.teacher)
        return attached(recipe, pixels=self.pixels, targets=self.targets, release=self.release)

    def write(self, folder: RunFolder, choices: Choices) -> None:
        """Each start writes the same, unless --force has changed the keys that they depend on."""
        records: dict[Path, dict[str, Any]] = {
            folder.measured: {
                "pixels": asdict(self.pixels),
                "targets": asdict(self.targets),
                "edition": self.edition,
            },
            folder.release: asdict(self.release) if self.release else {},
            folder.backend: {"backend": self.backend},
        }
        if self.teacher:
            records[folder.teacher] = _teacher_as_json(self.teacher)
        for split, layout in self.layouts.items():
            records[folder.layout(split)] = {"asked": _asked(choices), "layout": layout.as_json()}
        for file, record in records.items():
            files.write_json(file, {"format_version": FORMAT_VERSION, **record})


def read_facts(run: object, recipe: TrainingRecipe) -> RunFacts | None:
    """Return the facts of a run that has a checkpoint. `recipe` tells what an older one lacks."""
    if not (isinstance(run, Path) and (folder := RunFolder(run)).saved_steps()):
        return None
    measured, release, backend = (
        files.read_versioned(file, FORMAT_VERSION)
        for file in (folder.measured, folder.release, folder.backend)
    )
    backbone, views = recipe.model.backbone, recipe.views
    if not measured:  # The run began when every image was read as an 8-bit photo.
        was_possible = "auto" not in (views.mean, views.std) and views.kind != "none"
        asked = asked_of(DataConfig(), views) if was_possible else ""
        measured = {"pixels": {"kind": "photos-1", "asked": asked}, "targets": {"asked": "auto"}}
    if not (release or recipe.model.library.has_a_config):  # It has used ImageNet's statistics.
        release = {"backbone": backbone}
    kept = files.to_dataclass(Release, release) if release.get("backbone") == backbone else None
    was_auto = "dali" if sys.platform == "linux" else "torchvision"
    named = was_auto if recipe.data.backend == "auto" else recipe.data.backend
    return RunFacts(
        layouts=_layouts(folder, recipe.data.choices),
        pixels=with_statistics_of(kept, pixels_from(measured["pixels"])),
        targets=from_json(Targets, measured["targets"]),
        release=kept,
        backend=backend.get("backend", named),
        edition=measured.get("edition", 1),
        teacher=_teacher_from(files.read_versioned(folder.teacher, FORMAT_VERSION), recipe),
    )


def _teacher_as_json(teacher: FixedTeacher) -> dict[str, Any]:
    """Where its weights were is left out, since the checkpoints have them."""
    return {
        "name": teacher.name,
        "model": schema.flatten(teacher.model),
        "release": teacher.model.release and asdict(teacher.model.release),
        "size": teacher.size,
        "pixels": asdict(teacher.pixels),
    }


def _teacher_from(stored: dict[str, Any], recipe: TrainingRecipe) -> FixedTeacher | None:
    if not (stored and recipe.teacher_name):
        return None
    release = stored["release"] and files.to_dataclass(Release, stored["release"])
    model = replace(schema.build(ModelConfig, stored["model"]), release=release)
    pixels = pixels_from(stored["pixels"])
    return FixedTeacher(name=stored["name"], model=model, size=stored["size"], pixels=pixels)


def _layouts(folder: RunFolder, choices: Choices) -> dict[Split, Layout]:
    """A layout holds only for the keys that it was settled under."""
    stored = {split: files.read_versioned(folder.layout(split), FORMAT_VERSION) for split in SPLITS}
    return {
        split: Layout.from_json(record["layout"])
        for split, record in stored.items()
        if record.get("asked") == _asked(choices)
    }


def _asked(choices: Choices) -> dict[str, str]:
    """data.root is left out, since it moves with the data."""
    given = choices._replace(root=None).given | {"channel_axis": choices.channel_axis}
    return {key: str(value) for key, value in given.items() if value != "auto"}


def load_recipe(name: str, overrides: list[str]) -> TrainingRecipe:
    loaded = load(name, overrides)
    assert isinstance(loaded, TrainingRecipe)
    return with_kept(loaded)


def with_kept(recipe: TrainingRecipe) -> TrainingRecipe:
    """Attach the facts of the recipe's run, unless it has some already."""
    kept = read_facts(recipe.run.dir, recipe) if recipe.views.pixels.asked is None else None
    return kept.applied_to(recipe) if kept else recipe


def attached(
    recipe: TrainingRecipe, pixels: Pixels | None = None, targets: Targets | None = None,
    release: Release | None = None,
) -> TrainingRecipe:  # fmt: skip
    views = replace(recipe.views, pixels=pixels or recipe.views.pixels)
    if release and not recipe.train.supervised:  # A classifier is scored as it was trained.
        views = replace(views, released=(release.size, release.crop))
    return replace(
        recipe,
        views=views,
        train=replace(recipe.train, targets=targets or recipe.train.targets),
        model=replace(recipe.model, release=release or recipe.model.release),
    )


def with_statistics_of(release: Release | None, pixels: Pixels) -> Pixels:
    """A release's mean and deviation are for photos. What was measured comes before them."""
    if not (release and pixels.are_photos):
        return pixels
    mean, std = (tuple(each * 3)[:3] for each in (release.mean, release.std))
    return replace(pixels, mean=pixels.mean or mean, std=pixels.std or std)


def pixels_from(stored: dict[str, Any]) -> Pixels:
    return from_json(Pixels, {"as_stored": True} | stored)


def from_json(cls: type[_T], stored: dict[str, Any]) -> _T:
    return files.to_dataclass(cls, {name: as_tuples(value) for name, value in stored.items()})
