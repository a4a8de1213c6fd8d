"""The ranks that write a checkpoint: rank 0 alone, or each rank of a sharded run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from hpc.errors import Problem
from train.distributed.world import LONGEST_WORK_ALONE, World

_T = TypeVar("_T")


class Writers:
    def __init__(self, world: World, *, is_sharded: bool) -> None:
        self.count = world.size if is_sharded else 1
        self.include_me, self.am_first = world.rank < self.count, world.rank == 0
        self._world = world
        if self.count > 1:  # The thread that saves can't share a group with the one that trains.
            timeout = max(world.timeout, LONGEST_WORK_ALONE)
            self._group: Any = dist.new_group(backend="gloo", timeout=timeout, group_desc="saving")

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any writer raised it. Only the training thread may ask."""
        return self._world.any(*flags) if self.count > 1 else list(flags)

    def each(self, action: Callable[[], _T]) -> list[_T]:
        """Return what an action gives on each writer. If it fails on any, it fails on all."""
        if self.count == 1:
            return [action()]
        outcomes: list[Any] = [None] * self.count
        try:
            own: Any = action()
        except (OSError, Problem) as error:
            own = error
        dist.all_gather_object(outcomes, own, self._group)
        if failure := next((each for each in outcomes if isinstance(each, Exception)), None):
            raise failure
        return outcomes

    def first(self, action: Callable[[], _T]) -> _T:
        """Return on each writer what an action gives on the first."""
        return cast(_T, self.each(lambda: action() if self.am_first else None)[0])
