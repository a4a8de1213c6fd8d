"""Finding the step at which the loss stopped being finite, and the files that were in it."""

from collections import deque
from pathlib import Path

import torch

from hpc.storage import files
from pipelines.formats.listing import in_words
from pipelines.loader import Loader
from pipelines.plan import Plan
from train.distributed.world import World


class RecentLosses:
    """The loss is read only at a logged step, since that waits for the GPU. This keeps the rest."""

    def __init__(self, world: World, steps: int) -> None:
        self._world = world
        self._losses: deque[tuple[int, torch.Tensor]] = deque(maxlen=steps)

    def note(self, step: int, loss: torch.Tensor) -> None:
        self._losses.append((step, loss))

    def first_bad_step(self) -> int | None:
        """Return the first at which any rank's loss was not finite. All ranks must call this."""
        own = [step for step, loss in self._losses if not loss.isfinite()]
        return min((step for steps in self._world.from_all(own) for step in steps), default=None)


def name_the_files(loader: Loader, plan: Plan, step: int, world: World, out: Path) -> str:
    """Render a step's batch again, list its files, and return a sentence. All ranks must call this.

    Steps count from 1 here, as in the log.
    """
    batch = next(loader.training(plan, [step - 1], world.rank, world.size))
    by_image = batch.views.reshape(len(batch.indices), -1)
    largest = by_image.abs().nan_to_num(torch.inf).amax(1).tolist()
    own = zip(largest, map(loader.source.name, batch.indices.tolist()), strict=True)
    found = sorted((each for part in world.from_all(list(own)) for each in part), reverse=True)
    if world.rank == 0:
        files.write_text(out, "".join(f"{value:.3g}\t{name}\n" for value, name in found))
    return (
        f"Step {step} had these images, with the largest value ({found[0][0]:.3g}) first: "
        f"{in_words(name for _, name in found)}. {out} lists them."
    )
