"""From a trace to each rank's memory, and the fastest way that fits. These functions are pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from train.planning.tracing import Trace
from train.settings.config import OptimConfig, TrainConfig

Shard = Literal[False, "node", "all"]

GIB = 2**30
FIXED_ALLOWANCE = 3 * GIB
"""For CUDA's context, NCCL's buffers, and DALI with the batches that it has ready."""

FRAGMENTATION = 0.1
"""The share that torch's allocator holds beyond the tensors."""

BLOCKS_GATHERED = 4
"""One block runs, the next arrives in a buffer and is copied out, and a gradient is being sent."""


class Ranks(NamedTuple):
    total: int
    per_node: int
    """It is 1 if the nodes differ in that."""


class Way(NamedTuple):
    shard: Shard
    recompute: bool

    def __str__(self) -> str:
        return f"train.shard={self.shard} train.recompute={self.recompute}".lower()


@dataclass(frozen=True, kw_only=True)
class Memory:
    """One rank's bytes at its peak."""

    weights: int
    gradients: int
    optimiser: int
    gathered: int
    activations: int
    """The largest of what a step, an update and a scored batch need for a moment."""

    @property
    def tensors(self) -> int:
        return sum(vars(self).values())

    @property
    def on_a_gpu(self) -> int:
        return round(self.tensors * (1 + FRAGMENTATION)) + FIXED_ALLOWANCE


def ways(config: TrainConfig, ranks: Ranks) -> list[Way]:
    """Return what the keys allow, the fastest first.

    Sharding's traffic overlaps with the arithmetic, and recomputation adds a quarter to that.
    """
    shards: list[Shard] = [False if config.shard == "auto" else config.shard]
    if config.shard == "auto" and ranks.total > 1:
        shards += ["node", "all"] if 1 < ranks.per_node < ranks.total else ["all"]
    recomputes = [False, True] if config.recompute == "auto" else [config.recompute]
    return [Way(shard, recompute) for recompute in recomputes for shard in shards]


def memory(trace: Trace, way: Way, ranks: Ranks, optim: OptimConfig, chunks: int) -> Memory:
    parts = {False: 1, "node": ranks.per_node, "all": ranks.total}[way.shard]
    trained = trace.trained // parts
    # The weights outside the blocks stay gathered, and so do their gradients.
    gathered = 2 * trace.outside_blocks + BLOCKS_GATHERED * trace.largest_block
    # Until the last chunk, DDP sums the gradients beside its own buffers.
    copies = 2 if chunks > 1 and not way.shard else 1
    # In a single pass, FSDP2 makes room for a gradient only once it is complete.
    is_late = bool(way.shard) and chunks == 1
    step = max(
        peak - is_late * (trace.trained - complete) // parts
        for complete, peak in trace.activations.items()
    )
    return Memory(
        weights=trace.weights // parts + trace.buffers,
        gradients=copies * trained,
        optimiser=moments(optim) * trained,
        gathered=gathered if way.shard else 0,
        activations=max(step, trace.scoring, trained),
    )


def moments(optim: OptimConfig) -> int:
    """Return how many values the optimiser keeps for each weight."""
    return {"adamw": 2, "lars": 1, "sgd": int(optim.momentum > 0)}[optim.name]


def choose(needs: Mapping[Way, Memory], capacity: int) -> Way:
    """Return the first way that fits. If none does, return the one that comes closest."""
    return min(needs, key=lambda way: max(needs[way].on_a_gpu, capacity))
