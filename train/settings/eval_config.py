"""The recipe's section on scoring, with its named sets. Nothing here imports torch."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Literal

from annotated_types import Ge

from hpc.errors import SettingError, suggest
from hpc.settings.values import Count, Positive
from hpc.state import metric_names
from pipelines.config import DataConfig, Location, ReadingConfig
from train.settings.config import Role, TargetKind


@dataclass(frozen=True, kw_only=True)
class EvalSet(ReadingConfig):
    path: Location = field()
    """The labelled images that the probes learn from."""

    val_path: Location | None = None
    """The images to score on. Unset: the validation split of `path`, unless `val_fraction` is set.
    """

    target: Literal["auto"] | TargetKind = "auto"
    """What a label is, as for `train.target`. With `masks` set, `auto` scores the masks."""

    split_tags: bool | None = None
    """As `train.split_tags`."""

    def within(self, data: DataConfig) -> DataConfig:
        """Return a data section that reads this set, with the run's backend and threads."""
        own = {each.name: getattr(self, each.name) for each in fields(ReadingConfig)}
        own["val_path"] = None if self.val_fraction else self.val_path or self.path
        return replace(data, **own, stage_dir=None)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    enabled: bool = True
    """Score the model at step 0 and at the end: by kNN and a linear probe, or a classifier by its
    own answers."""

    network: Literal["auto"] | Role = "auto"
    """Whose encoder is scored, embedded and exported. `auto` is the one that the method's authors
    evaluate: the teacher for DINO and DINOv2, and the student for the others."""

    sets: dict[str, EvalSet] = field(default_factory=dict, hash=False)
    """Labelled sets by name, each with [its own keys](#evalsetsname). They are scored apart from
    the training images, as `NAME/knn_top1` and so on."""

    every_epochs: Positive | None = None
    """Also score it this often. It may be a fraction."""

    best: str | None = None
    """The score that chooses the best checkpoint, such as `NAME/linear_top1`. That one is kept for
    good, and `--step best` names it. `auto` is the first set's main score."""

    shots: tuple[Count, ...] = (1, 5)
    """Classes are also scored from so few labels each, as `5shot_top1` and so on."""

    bank_size: Annotated[int, Ge(2)] = 50_000
    """The most training images that kNN and the probe learn from during training.
    `hpc evaluate` takes all, unless you give it this key."""

    bank_patches: Annotated[int, Ge(2)] = 100_000
    """The most patches that the probe for masks learns from. It bounds that probe's memory."""

    batch_size: Count = 256
    """Views that a rank scores at a time."""

    online_probe: bool = True
    """Where there are labels, train a linear classifier on detached features as the run goes."""

    def __post_init__(self) -> None:
        for name in self.sets:
            if not re.fullmatch(r"[\w-]{1,40}", name):
                raise SettingError(f"sets.{name}", "must be named with up to 40 letters or digits.")
        if self.best in (None, "auto"):
            return
        name, _, metric = str(self.best).rpartition("/")
        if name and name not in self.sets:
            raise SettingError("best", f"is {self.best}, but eval.sets has no {name}.")
        known = [
            key
            for task in metric_names.TASKS
            for by_its_head in (False, True)
            for key in metric_names.of_task(task, self.shots, by_its_head=by_its_head)
        ]
        if metric not in known:
            raise SettingError(
                "best", f"is {self.best}, which is no score.{suggest(metric, known)}"
            )
