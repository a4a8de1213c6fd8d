"""Showing the plan on the login node, and refusing a run that can't fit."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpc.errors import InputError
from train.checkpoints import trial
from train.planning import choosing, plan
from train.planning.choosing import GIB, Ranks
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

CLEARLY_OVER = 1.25
"""A run is refused only if its tensors alone need so many times a GPU's memory."""

_checked: set[str] = set()


def check(
    recipe: TrainingRecipe, nodes: int, per_node: int, sizes_gib: Sequence[int] | None, *,
    show: bool,
) -> None:  # fmt: skip
    """The arguments are those of `Recipe.check_fit`."""
    # Most runs of a sweep have the same plan.
    key = repr((recipe.model, recipe.views, recipe.train, recipe.method, recipe.optim.name))
    key += repr((recipe.data, recipe.eval, nodes, per_node, sizes_gib, show))
    if key in _checked:
        return
    ranks, capacity = Ranks(nodes * per_node, per_node), max(sizes_gib or [0]) * GIB
    try:
        recipe = trial.prepared(recipe)
        on_gpu, room = sizes_gib is not None, 0 if show else capacity
        found = plan.make(recipe, trial.CLASSES, ranks, on_gpu=on_gpu, room=room)
    except Exception as error:
        plan.say_why_there_is_none(error)
        return
    if show:
        log.info(found.in_words())
        for size in sizes_gib or ():
            log.info(f"On GPUs of {size} GiB, it takes {choosing.choose(found.needs, size * GIB)}.")
        if on_gpu and not capacity:
            log.info("The GPUs' type is unknown here. The job takes the first row that fits them.")
    way = choosing.choose(found.needs, capacity)
    if (least := found.needs[way]).on_a_gpu > capacity > 0:
        need = f"{least.on_a_gpu / GIB:.0f} GiB of each GPU, and these have {capacity // GIB}"
        is_open = recipe.train.shard == recipe.train.recompute == "auto"
        if is_open and least.tensors > CLEARLY_OVER * capacity:
            advice = " or ".join(_remedies(recipe, ranks, capacity, least.on_a_gpu))
            raise InputError(
                f"at best, the run needs {need}.\n"
                + (f"It would fit with {advice}." if advice else "Use a smaller model or views.")
                + f" To try it as it is, pass {way}."
            )
        log.warning(f"the run may not fit. By its plan it needs {need}.")
    _checked.add(key)


def _remedies(recipe: TrainingRecipe, ranks: Ranks, capacity: int, need: int) -> Iterator[str]:
    """Double the GPUs, and then the chunks, until a plan fits or a rank is down to two images."""
    config = recipe.train
    at_once = math.ceil(config.batch_size / config.chunks)
    powers = range(math.ceil(math.log2(need / capacity)), (at_once // ranks.total).bit_length() - 1)

    def fits(gpus: int, chunk_size: int | None) -> bool:
        tried = replace(recipe, train=replace(config, chunk_size=chunk_size, recompute=True))
        found = plan.make(tried, trial.CLASSES, ranks._replace(total=gpus), on_gpu=True)
        return any(each.on_a_gpu <= capacity for each in found.needs.values())

    counts, sizes = [ranks.total << n for n in powers], [at_once >> n for n in powers]
    if count := next((each for each in counts if fits(each, config.chunk_size)), None):
        yield f"{count} GPUs"
    if size := next((each for each in sizes if fits(ranks.total, each)), None):
        yield f"train.chunk_size={size}"
