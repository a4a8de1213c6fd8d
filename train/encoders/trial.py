"""Building a recipe's model on the login node, so that a mistake is found before the queue."""

import logging
from dataclasses import replace

import torch

from train import methods
from train.architectures import released
from train.encoders import weights
from train.recipe import TrainingRecipe
from train.user_code import MissingPackage

log = logging.getLogger(__name__)

_tried: set[str] = set()


def build(recipe: TrainingRecipe) -> None:
    """This also fetches published weights, since the nodes may have no internet."""
    # Most runs of a sweep have the same model.
    model = repr((recipe.model, recipe.views, recipe.train.objective, recipe.method))
    if model in _tried:
        return
    goes_on = recipe.has_checkpoint
    if recipe.run.code and all(path.exists() for path in recipe.run.code):
        # The run is about to get a new copy of these files.
        recipe = replace(recipe, run=replace(recipe.run, dir=None))
    try:
        with torch.random.fork_rng([]):
            method = methods.build(recipe, ["any", "class"])
    except MissingPackage as error:
        if not (recipe.container.image or recipe.cluster.python):
            raise
        log.info(f"The job will check the model. On this machine, {error}")
        return
    released.views_of(recipe)
    if recipe.model.first_weights and not goes_on:
        weights.load_into(method, weights.read(recipe.model))
    _tried.add(model)
