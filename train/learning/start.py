"""Where an attempt starts: at the newest checkpoint, at released weights, or at random ones."""

import logging
from functools import partial

from hpc.process import heartbeat
from hpc.state import lifecycle
from hpc.storage.patience import patiently
from hpc.storage.runfolder import RunFolder
from train.checkpoints import loading, weights
from train.data import recognition
from train.data.sets import Data
from train.distributed.world import World
from train.learning.learner import Learner
from train.methods import Method
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def learner(recipe: TrainingRecipe, data: Data, folder: RunFolder, world: World) -> Learner:
    """Return the learner for the next step, once the run folder records how it began."""
    learning = recipe.learning_settings()
    learning["data.path's list of images"] = data.identity()["the list of images"]
    if world.rank == 0:
        lifecycle.refuse_changes(folder, learning)
        if recipe.has_checkpoint:
            recognition.check_unchanged(recipe, data.train)
    heartbeat.beat(f"{heartbeat.STARTING}: loading the weights")
    state = loading.load(folder, world, broadcast=not recipe.train.is_sharded)
    first = None if state else partial(_load_first_weights, world)
    heartbeat.beat(f"{heartbeat.STARTING}: building the model")
    learner = Learner(recipe, world, data.outputs, data.plan().steps_per_epoch, first)
    if state:
        heartbeat.beat(f"{heartbeat.STARTING}: loading the weights")
        learner.load_state_dict(state)
        log.info(f"Going on from step {learner.step}.")
    if (method := learner.network.model).teachers:
        log.info(f"Scores and exports are of {method.scored_in_words} (eval.network).")
    if world.rank == 0:
        learner.schedule = learner.schedule.going_on(
            folder, learner.step, warms_up=learner.has_a_new_optimizer
        )
        learning |= recipe.learning_settings_as_given()
        patiently(partial(_record, folder, data, learner, learning), folder.path)
    learner.schedule = world.from_rank_zero(learner.schedule)
    return learner


def _load_first_weights(world: World, method: Method) -> None:
    for line in weights.give_first_weights(method, world):
        log.info(line)


def _record(folder: RunFolder, data: Data, learner: Learner, learning: dict[str, object]) -> None:
    loading.set_aside_later_ones(folder, learner.step)
    if not learner.step:
        folder.sample.unlink(missing_ok=True)
    data.record(folder)
    learner.schedule.record(folder)
    lifecycle.record_learning(folder, learning)
