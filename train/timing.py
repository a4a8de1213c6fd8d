"""Timing the parts of a step, each alone and then together. The slowest rank sets every rate."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pipelines.loader import Batch
from pipelines.plan import share
from pipelines.reader import BATCHES_AHEAD, Reader
from train.data import Data
from train.learner import Learner
from train.world import World

WARM_UP_STEPS, LEAST_STEPS = 3, 5


def measure(data: Data, world: World, seconds: float) -> dict[str, Any]:
    plan, source = data.plan(), data.train
    loader = data.loader(source, world.device, world.threads)
    learner = Learner(data.recipe, world, source.classes)
    mine = share(plan.batch_size, world.rank, world.size)
    steps = itertools.count()  # Shared, so that no measure finds the files of another in a cache.

    def batches() -> Iterator[Batch]:
        return loader.training(plan, steps, world.rank, world.size)

    def learn(batch: Batch) -> None:
        learner.learn(batch.views, data.labels(batch.indices), lr=0.0)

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

    reads = Reader(source, plan.block_size).ahead((n, plan.batch(n)[mine]) for n in steps)
    figures = {"storage_images_per_s": rate(reads, BATCHES_AHEAD + plan.block_size)}
    ready = next(loader.training(plan, [0], world.rank, world.size))
    figures["model_images_per_s"] = rate(map(learn, itertools.repeat(ready)))
    before = _collectives_so_far()
    learn(ready)
    figures["collectives_per_step"] = _collectives_so_far() - before
    figures["loader_images_per_s"] = rate(batches())
    figures["step_images_per_s"] = rate(map(learn, batches()))
    return figures | {
        "world_size": world.size,
        "device": world.device.type,
        "device_name": world.bound.name,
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


def _collectives_so_far() -> int:
    """Count those of all the ranks, which leaves out batch norm within a node."""
    assert dist.group.WORLD
    return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[attr-defined]
