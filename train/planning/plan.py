"""A run's plan: what each way of running it needs, and that in words."""

import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cache

from train.planning import choosing
from train.planning.choosing import GIB, Memory, Ranks, Way
from train.planning.tracing import Trace, trace
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    ranks: Ranks
    on_gpu: bool
    needs: dict[Way, Memory]
    """The fastest way comes first."""

    flop: int
    """The arithmetic of a step on all ranks. What is computed twice counts once."""

    checkpoint_bytes: int

    def in_words(self) -> str:
        is_large = any(need.tensors >= GIB for need in self.needs.values())
        unit, size = ("GiB", GIB) if is_large else ("MiB", 2**20)
        table = [["shard", "recompute", *(each.name for each in fields(Memory)), "total"]]
        for way, need in self.needs.items():
            parts = [*astuple(need), need.on_a_gpu if self.on_gpu else need.tensors]
            table.append([*(str(key).lower() for key in way), *(f"{x / size:.1f}" for x in parts)])
        count, device = self.ranks.total, "GPU" if self.on_gpu else "rank"
        lines = [f"The plan for {count} {device}{'s' * (count > 1)}, in {unit} on each:"]
        lines += ["".join(f"{cell:>12}" for cell in row) for row in table]
        if self.on_gpu:
            lines.append(
                f"The total allows {choosing.FIXED_ALLOWANCE // GIB} GiB for CUDA, NCCL and DALI, "
                f"and {choosing.FRAGMENTATION:.0%} for fragmentation."
            )
        flop = f"{self.flop / 1e12:,.1f} T" if self.flop >= 1e12 else f"{self.flop / 1e9:.1f} G"
        saved = f"{self.checkpoint_bytes / size:.1f} {unit}"
        return "\n".join([*lines, f"A step takes {flop}FLOP, and a checkpoint {saved}."])


def make(
    recipe: TrainingRecipe, classes: Sequence[str], ranks: Ranks, *, on_gpu: bool, room: int = 0
) -> Plan:
    """Once a way fits in `room` bytes, the slower ones are left out."""
    config = recipe.train
    if on_gpu and config.precision == "auto":
        config = replace(config, precision="bf16")  # fp16 takes the same memory.

    @cache
    def traced(recompute: bool) -> Trace:
        settled = replace(recipe, train=replace(config, recompute=recompute))
        return trace(settled, classes, ranks.total, on_gpu=on_gpu)

    needs = {}
    for way in choosing.ways(config, ranks):
        needs[way] = choosing.memory(traced(way.recompute), way, ranks, recipe.optim, config.chunks)
        if needs[way].on_a_gpu <= room:
            break
    last = traced(way.recompute)
    saved = last.weights + last.buffers + choosing.moments(recipe.optim) * last.trained
    return Plan(ranks=ranks, on_gpu=on_gpu, needs=needs, flop=last.flop, checkpoint_bytes=saved)


def say_why_there_is_none(error: Exception) -> None:
    cause = str(error).partition("\n")[0].rstrip(".")[:200]
    log.info(
        f"There is no plan, since the model can't be traced ({type(error).__name__}: {cause})."
    )
