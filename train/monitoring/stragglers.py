"""Finding a slow rank that delays all the others.

Step times can't show it: the ranks wait for each other at every layer, so all take as long.
"""

import logging
import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch

from train.distributed.world import World
from train.encoders.layers import at_any_size
from train.network import Network

log = logging.getLogger(__name__)

EVERY_STEPS = 100
"""A check costs one forward pass and one wait for the GPU."""

SLOW_SHARE = 0.25
"""A rank is slow when it needs this share of a step longer than the typical rank."""

PASSES_IN_A_STEP = 3
"""A backward pass takes about as long as two forward ones."""


class Stragglers:
    def __init__(self, network: Network, world: World, most_views: int) -> None:
        self._most_views = most_views
        self._network = network
        self._world = world
        self._suspects: set[int] = set()
        self._named: set[int] = set()
        self._steps, self._waited_s, self._checked_at = 0, 0.0, time.monotonic()

    def note_step(self, views: torch.Tensor, waited_s: float, *, may_wait: bool) -> None:
        """`waited_s` is how long this rank waited for the step's batch."""
        self._steps += 1
        self._waited_s += waited_s
        if self._steps < EVERY_STEPS or not may_wait or self._world.size == 1:
            return
        step_s = (time.monotonic() - self._checked_at) / self._steps
        own = (self._waited_s / self._steps, PASSES_IN_A_STEP * self._time_alone(views))
        times = self._world.from_all(own)
        slow = slow_ranks([sum(each) for each in times], step_s)
        # A rank is reported only if it is slow twice in a row, because one timing is noisy.
        for rank in sorted(slow & self._suspects - self._named) if self._world.rank == 0 else ():
            self._named.add(rank)
            (data_s, device_s), fastest_s = times[rank], min(each for _, each in times)
            log.warning(
                f"rank {rank} on {self._world.cards[rank].host} is slow, and holds the others up: "
                f"in a step of {step_s:.2f} s it waits {data_s:.2f} s for data, and its "
                f"device takes {device_s / fastest_s:.1f} times as long as the fastest."
            )
        self._suspects = slow
        self._steps, self._waited_s, self._checked_at = 0, 0.0, time.monotonic()

    def _time_alone(self, views: torch.Tensor) -> float:
        """Time a forward pass in evaluation mode, which has no collective and changes nothing."""
        torch.zeros(1, device=self._world.device).item()  # Let the GPU finish the step first.
        began = time.monotonic()
        with self._network.frozen():
            encoder = partial(at_any_size, self._network.model.encoder)
            self._network.run(encoder, views[: self._most_views])[0, 0].item()
        return time.monotonic() - began


def slow_ranks(needed_s: Sequence[float], step_s: float) -> set[int]:
    typical = statistics.median_low(needed_s)
    return {rank for rank, own in enumerate(needed_s) if own - typical > SLOW_SHARE * step_s}
