"""Settling `train.shard` and `train.recompute` for the GPUs that an attempt has got."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hpc.process import heartbeat
from train.distributed.world import World
from train.planning import choosing, plan
from train.planning.choosing import GIB, Ranks
from train.planning.plan import Plan
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def settled(
    recipe: TrainingRecipe, classes: Sequence[str], world: World
) -> tuple[TrainingRecipe, Plan | None]:
    """All ranks call this, and get the same. Without a plan, `auto` stays, and counts as false."""
    if not (world.bound.memory or recipe.train.saves_memory):
        return recipe, None
    heartbeat.beat(f"{heartbeat.STARTING}: planning the memory")
    capacity = min(world.from_all(world.bound.memory))
    found = world.from_rank_zero(
        _made(recipe, classes, world, capacity) if world.rank == 0 else None
    )
    if not found:
        return recipe, None
    way = choosing.choose(found.needs, capacity or sys.maxsize)
    log.info(f"{found.in_words()}\nThe run takes {way}.")
    if found.needs[way].on_a_gpu > capacity > 0:
        log.warning(f"by its plan, the run may not fit in the {capacity / GIB:.0f} GiB of a GPU.")
    config = replace(recipe.train, shard=way.shard, recompute=way.recompute)
    return replace(recipe, train=config), found


def _made(
    recipe: TrainingRecipe, classes: Sequence[str], world: World, capacity: int
) -> Plan | None:
    per_node = set(Counter(card.host for card in world.cards).values())
    ranks = Ranks(world.size, min(per_node) if len(per_node) == 1 else 1)
    try:
        return plan.make(recipe, classes, ranks, on_gpu=capacity > 0, room=capacity or sys.maxsize)
    except Exception as error:  # A real mistake comes again when the model is built.
        plan.say_why_there_is_none(error)
        return None
