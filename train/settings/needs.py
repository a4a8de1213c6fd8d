"""Which packages a recipe needs, and whether its image or this Python has them."""

import importlib.util
import platform
from collections.abc import Iterator
from typing import get_args

from hpc import catalog
from hpc.errors import InputError
from hpc.node import builds, contents
from hpc.node.contents import Contents
from pipelines import extras
from pipelines.config import Location
from pipelines.formats import Split, inputs
from train.settings.config import Tracker
from train.settings.libraries import LIBRARIES, library_of
from train.settings.recipe import TrainingRecipe

_ALWAYS = (
    "torch", "torchvision", "numpy", "PIL", "braceexpand", "jinja2", "omegaconf", "psutil",
    "pydantic", "rich", "submitit", "yaml", *["cykooz_resizer"] * (platform.machine() != "aarch64"),
)  # fmt: skip
_MODELS = [library.package for library in LIBRARIES if library.package]
_BACKENDS = {"dali": "nvidia.dali", "opencv": "cv2"}
_READERS = sorted({module for modules in extras.READERS.values() for module in modules})
MODULES = (*_ALWAYS, *_MODELS, *_BACKENDS.values(), *get_args(Tracker), *_READERS)


def check_image(recipe: TrainingRecipe) -> None:
    """Ask the recipe's image from outside."""
    if recipe.runs_own_code and (found := contents.of(recipe, MODULES)):
        refuse_if_lacking(recipe, found)


def check_this_python(recipe: TrainingRecipe) -> None:
    absent = [module for module in MODULES if not _is_here(module)]
    if recipe.container.image:  # This is its job.
        refuse_if_lacking(recipe, Contents(absent, catalog.load("torch.version:cuda")))
        return
    for module, key in _of_keys(recipe):
        if module in absent:
            raise InputError(f"{key} needs the package {module}. Run: pip install {module}")


def refuse_if_lacking(recipe: TrainingRecipe, image: Contents) -> None:
    needs = [*((module, "the trainer") for module in _ALWAYS), *_of_keys(recipe)]
    if backend := _BACKENDS.get(recipe.data.backend):
        needs.append((backend, "data.backend"))
    # A run that goes on has read its data before. Looking at the data can take seconds.
    goes_on = recipe.has_checkpoint and not recipe.run.command
    if {*_READERS} & {*image.absent} and not goes_on:
        needs += _of_data(recipe)
    if lacking := [(module, key) for module, key in needs if module in image.absent]:
        modules, keys = (", ".join(dict.fromkeys(words)) for words in zip(*lacking, strict=True))
        cuda = int(image.cuda.partition(".")[0]) if image.cuda else None
        raise InputError(
            f"container.image lacks {modules}, needed by {keys}. "
            f"To fix it, build an image: {builds.command(recipe.container.image, 'new', cuda)}"
        )


def _of_keys(recipe: TrainingRecipe) -> Iterator[tuple[str, str]]:
    """Yield each module that a key names, with that key."""
    names = {"model.backbone": recipe.model.backbone, "model.weights": recipe.model.weights}
    teacher = recipe.teacher.model.backbone if recipe.teacher else recipe.teacher_name
    for key, name in (names | {"method.teacher": teacher}).items():
        if (library := library_of(name)) and library.package:
            yield library.package, key
    if recipe.run.command[1:2] in ((), ("checkup",)):  # A job that scores or packs logs nothing.
        yield from ((tracker, "log.trackers") for tracker in recipe.log.trackers)


def _of_data(recipe: TrainingRecipe) -> Iterator[tuple[str, str]]:
    """Yield the modules that read the first files of the data, each with its key."""
    data = recipe.data
    paths: list[tuple[str, Location | None, Split]] = [("data.path", data.path, "train")]
    if recipe.eval.enabled or recipe.run.command:
        paths.append(("data.val_path", data.val_path, "val"))
        for each in recipe.for_each_set():
            yield from ((name, f"eval.sets.{each.set_name}") for name, _ in _of_data(each))
    for key, path, split in paths:
        kinds = inputs.kinds_of_files(path, split, recipe.choices_for(split))
        yield from ((name, key) for kind in sorted(kinds) for name in extras.READERS.get(kind, ()))


def _is_here(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # The package above it is missing too.
        return False
