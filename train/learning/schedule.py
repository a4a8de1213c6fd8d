"""The schedules of a run, also if its length was changed after it began."""

import logging
import math
from dataclasses import asdict, dataclass, replace

from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from train.learning import optim
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
LEAST_RAMP = 0.1
"""The rate takes at least this share of the remaining steps to reach the new schedule."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    peak: float
    warmup_steps: int
    total_steps: int
    final_scale: float
    first_scale: float = 0.0

    ramp_from: int = 0
    ramp_steps: int = 0
    ramp_rate: float = 0.0
    """For so many steps from that one, the rate moves smoothly from this to the schedule's."""

    ramp_cosine: float | None = None
    """The same for `cosine`. In a run of version 1, that goes straight to the schedule's."""

    @classmethod
    def of(cls, recipe: TrainingRecipe, steps_per_epoch: int, total_steps: int) -> "Schedule":
        return cls(
            peak=recipe.optim.peak_lr(recipe.train.batch_size),
            warmup_steps=round(recipe.optim.warmup_epochs * steps_per_epoch),
            total_steps=total_steps,
            final_scale=recipe.optim.final_lr_scale,
            first_scale=recipe.optim.first_lr_scale,
        )

    def __call__(self, step: int) -> float:
        rate = optim.learning_rate(
            step, peak=self.peak, warmup_steps=self.warmup_steps, total_steps=self.total_steps,
            final_scale=self.final_scale, first_scale=self.first_scale,
        )  # fmt: skip
        return self._ramped(step, self.ramp_rate, rate)

    def cosine(self, step: int) -> float:
        """Go from 1 to 0 over the run. A teacher's momentum and the weight decay follow this."""
        plain = (1 + math.cos(math.pi * step / self.total_steps)) / 2
        return plain if self.ramp_cosine is None else self._ramped(step, self.ramp_cosine, plain)

    def _ramped(self, step: int, start: float, scheduled: float) -> float:
        if not self.ramp_from <= step < self.ramp_from + self.ramp_steps:
            return scheduled
        share = (1 - math.cos(math.pi * (step - self.ramp_from) / self.ramp_steps)) / 2
        return start + share * (scheduled - start)

    def going_on(self, folder: RunFolder, step: int, *, warms_up: bool = False) -> "Schedule":
        """Return this schedule, joined to the one that the run has followed up to a step.

        An optimiser with no state `warms_up` from a rate of 0, as it does at the start of a run.
        """
        stored = files.read_versioned(folder.schedule, FORMAT_VERSION)
        # An older run has recorded only its length.
        earlier = replace(self, total_steps=folder.status().total_steps or self.total_steps)
        earlier = files.to_dataclass(Schedule, stored) if stored else earlier
        if not 0 < step < self.total_steps:
            return self
        if earlier.total_steps == self.total_steps and not warms_up:
            ramp = {key: x for key, x in asdict(earlier).items() if key.startswith("ramp_")}
            return replace(self, **ramp)
        rest, last = self.total_steps - step, min(step, earlier.total_steps) - 1
        steps = max(1, min(rest // 2, max(self.warmup_steps, round(LEAST_RAMP * rest))))
        rate = 0.0 if warms_up else earlier(last)
        reached = self(min(step + steps, self.total_steps - 1))
        log.info(
            f"The run now has {self.total_steps:,} steps. The learning rate moves from {rate:.3g} "
            f"to {reached:.3g} over {steps:,} steps, and then follows that length's schedule."
        )
        return replace(
            self, ramp_from=step, ramp_steps=steps, ramp_rate=rate, ramp_cosine=earlier.cosine(last)
        )

    def record(self, folder: RunFolder) -> None:
        files.write_json(folder.schedule, {"format_version": FORMAT_VERSION, **asdict(self)})
