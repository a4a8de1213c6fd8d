"""Building a recipe's model on the login node, so that a mistake is found before the queue."""

import contextlib
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from hpc.errors import MissingPackage
from hpc.storage.runfolder import RunFolder
from pipelines.config import asked_of
from pipelines.reading.sources import open_source
from train import methods
from train.checkpoints import loading, weights
from train.data import facts, scored_sets, sets, settling
from train.encoders import weightless
from train.methods import Method
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

FIRST_IMAGES = 32
CLASSES = ("any", "class")

LARGE_BYTES = 2**22
"""A parameter of this size gets no values, unless the model can't be built that way."""

_tried: set[str] = set()


def build(recipe: TrainingRecipe) -> None:
    """This also fetches published weights, since the nodes may have no internet."""
    # Most runs of a sweep have the same model.
    model = repr((recipe.data, recipe.model, recipe.views, recipe.train.objective, recipe.method))
    model += repr((recipe.train.target, recipe.eval))
    if model in _tried:
        return
    try:
        _check_the_labels(recipe)
        method = _built(recipe, CLASSES)
    except MissingPackage as error:
        if not (recipe.container.image or recipe.cluster.python):
            raise
        log.info(f"The job will check the model. On this machine, {error}")
        return
    if not recipe.has_checkpoint:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* copying from a non-meta parameter")
            weights.give_first_weights(method)
    _tried.add(model)


def go_on(recipe: TrainingRecipe) -> None:
    """Refuse a recipe whose model can't take the weights of the run's checkpoint."""
    assert recipe.run.dir
    state = loading.read(RunFolder(recipe.run.dir))
    classes = state.get("classes", ())
    if recipe.train.supervised:  # The last layer depends on all of the labels.
        opened = sets.Data.open(recipe, scoring=False)
        recipe, classes = opened.recipe, opened.outputs
    shapes = {name: torch.empty(x.shape, device="meta") for name, x in state["model"].items()}
    _built(recipe, classes).to("meta").load_weights(shapes)


def prepared(recipe: TrainingRecipe) -> TrainingRecipe:
    """Return the recipe with all that its model depends on."""
    recipe = _with_first_images(_with_its_code(facts.with_kept(recipe)))
    sets.transform_of(recipe)
    return recipe


def _check_the_labels(recipe: TrainingRecipe) -> None:
    """The job reuses the list of images. This machine need not have the job's backend."""
    opened: list[scored_sets.ScoredSet] = []
    if recipe.is_opened_before_the_queue:
        data, own = replace(recipe.data, backend="auto"), replace(recipe.eval, sets={}, best=None)
        here = _with_its_code(replace(recipe, data=data, eval=own))
        opened += sets.Data.open(here, scoring=recipe.eval.enabled).sets
    if recipe.eval.enabled and recipe.eval.sets:
        # Finding the tiles of all files is work for the job's ranks.
        named = (each for each in prepared(recipe).for_each_set() if not each.data.tile_size)
        opened += map(scored_sets.open_named, named)
    scored_sets.check_best(recipe, opened)


def _with_its_code(recipe: TrainingRecipe) -> TrainingRecipe:
    if recipe.run.code and all(path.exists() for path in recipe.run.code):
        # The run is about to get a new copy of these files.
        return replace(recipe, run=replace(recipe.run, dir=None))
    return recipe


def _built(recipe: TrainingRecipe, classes: Sequence[str]) -> Method:
    """A login node may have no room for a large model's weights."""
    recipe = prepared(recipe)
    with torch.random.fork_rng([]):
        with contextlib.suppress(Exception), weightless.parameters(LARGE_BYTES):
            return methods.build(recipe, classes)
        return methods.build(recipe, classes)  # This fails again if the recipe is to blame.


def _with_first_images(recipe: TrainingRecipe) -> TrainingRecipe:
    """The model depends on the images' channels. Listing all of them could take minutes."""
    if recipe.views.pixels.asked == asked_of(recipe.data, recipe.views):
        return recipe
    path, choices = recipe.data.path, recipe.choices_for("train")
    if isinstance(path, str) and not choices.is_users_own:
        path = "demo"  # Every published set is photos, and this one needs no download.
    return settling.measured(
        recipe, open_source(path, "train", choices, recipe.run, most=FIRST_IMAGES)
    )
