"""Timing the parts of a step, each alone and then together. The slowest rank sets every rate."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pipelines.loader import Batch
from pipelines.plan import share
from pipelines.reading.feed import Feed
from pipelines.reading.reader import BATCHES_AHEAD
from pipelines.rendering.backends import BACKENDS, fastest_backends, is_installed
from train.data.sets import Data
from train.distributed.world import World
from train.learning.learner import Learner
from train.planning import in_the_job

WARM_UP_STEPS, LEAST_STEPS = 3, 5


def measure(data: Data, world: World, seconds: float) -> dict[str, Any]:
    plan, source = data.plan(), data.train
    loader = data.loader(source, world.device, world.threads)
    recipe, _ = in_the_job.settled(data.recipe, data.outputs, world)
    learner = Learner(recipe, world, data.outputs, plan.steps_per_epoch)
    mine = share(plan.batch_size, world.rank, world.size)
    # Each measurement reads new files, so that none gains from the page cache.
    steps = itertools.count()

    def batches(backend: str) -> Iterator[Batch]:
        own = data.with_backend(backend).loader(source, world.device, world.threads)
        return own.training(plan, steps, world.rank, world.size)

    def learn(batch: Batch) -> None:
        learner.learn(batch.views, data.labels(batch.indices), 0.0, batch.groups)

    def rate(work: Iterator[object], warm_up: int = WARM_UP_STEPS) -> float:
        for _ in range(warm_up):
            next(work)
        _settle(world)
        began, count = time.monotonic(), 0
        while count < LEAST_STEPS or not world.any(time.monotonic() - began > seconds)[0]:
            next(work)
            count += 1
        _settle(world)
        return round(count * plan.batch_size / (time.monotonic() - began), 1)

    feed = Feed(
        source,
        lambda _: True,
        block_size=plan.block_size,
        piece_size=loader.piece_size,
        pixels=data.recipe.views.pixels,
    )
    pieces = feed.read((n, plan.batch(n)[mine]) for n in steps)
    reads = (piece for piece, _, _ in pieces if piece.is_last)
    figures: dict[str, Any] = {"storage_images_per_s": rate(reads, BATCHES_AHEAD + plan.block_size)}
    ready = next(loader.training(plan, [0], world.rank, world.size))
    figures["model_images_per_s"] = rate(map(learn, itertools.repeat(ready)))
    before = _collectives_so_far(world)
    learn(ready)
    figures["collectives_per_step"] = _collectives_so_far(world) - before
    figures["step_images_per_s"] = rate(map(learn, batches(loader.backend)))
    figures["backends"] = {name: rate(batches(name)) for name in _backends(data, world)}
    figures["loader_images_per_s"] = figures["backends"][loader.backend]
    return figures | {
        "world_size": world.size,
        "device": world.device.type,
        "device_name": world.bound.name,
        "compiled": learner.is_compiled,
        "threads": loader.threads,
        "backend": loader.backend,
        "encoded": source.encoded,
        "sharded": source.sharded,
        "blocks": plan.block_size > 1,
    }


def _settle(world: World) -> None:
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    world.any(False)


def _backends(data: Data, world: World) -> list[str]:
    """Return the recipe's own, and the others that every rank has."""
    missing = world.any(*(not is_installed(name) for name in BACKENDS))
    found = [name for name, lacking in zip(BACKENDS, missing, strict=True) if not lacking]
    able = fastest_backends(None, data.recipe.views.pixels)
    return list(dict.fromkeys([data.backend, *(name for name in found if name in able)]))


def _collectives_so_far(world: World) -> int:
    """Count those of DDP, the loss and batch norm."""
    groups = set(dist.distributed_c10d._world.pg_map) - {world.control}
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]
