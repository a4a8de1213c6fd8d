"""What a method is, and what it is given at each step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hpc.errors import InputError, SettingError
from hpc.settings import schema
from train.distributed import collectives
from train.encoders import vit
from train.encoders.blocks import freeze_all_but_the_last
from train.encoders.encoder import Start
from train.encoders.layers import Teacher, encode
from train.encoders.libraries import adapter_for, transformer_in
from train.encoders.tokens import Transformer
from train.methods.anchor import Anchor
from train.settings.config import Role
from train.settings.recipe import TrainingRecipe

Outputs = dict[str, Tensor]
"""Tensors with a row for each of this rank's images."""

Metrics = dict[str, Tensor]
"""The values to log, each as this rank's part of a sum. They stay on the device until then."""


@dataclass(frozen=True)
class Batch:
    """This rank's images, or one chunk of them."""

    groups: dict[str, Tensor]
    """Each group of views by name, shaped (images, views, channels, size, size)."""

    uniforms: Callable[..., Tensor]
    """`uniforms(*shape)` returns new numbers in [0, 1), shaped (images, *shape). An image gets the
    same ones on any number of ranks, and after a resume."""

    epoch: Tensor
    """How many epochs are done. It is a tensor, so that a compiled model is not compiled again."""

    places: range = range(0)
    """The images' positions in the global batch. A chunk holds every few."""

    @property
    def views(self) -> Tensor:
        """The main group."""
        return next(iter(self.groups.values()))


@dataclass(frozen=True, kw_only=True)
class Step:
    """Where the run stands, and the arithmetic that spans the ranks."""

    number: int
    """It counts from 0."""

    total: int
    epoch: float
    lr: float
    peak_lr: float
    batch_size: int
    """The images of all ranks."""

    seed: int
    left: float | None = None
    """How much of its way a cosine has yet to go, if the run's length has changed."""

    @cached_property
    def generator(self) -> torch.Generator:
        """A generator on the CPU that gives every rank the same numbers."""
        return torch.Generator().manual_seed(hash((self.seed, self.number)))

    def cosine(self, start: float, end: float) -> float:
        """Return a value that goes from `start` to `end` over the run."""
        plain = (1 + math.cos(math.pi * self.number / self.total)) / 2
        return end + (start - end) * (plain if self.left is None else self.left)

    def mean(self, values: Tensor) -> Tensor:
        """Return this rank's part of the batch's mean, for values with a row for each image."""
        return values.mean() * len(values) / self.batch_size

    def part(self, value: Tensor) -> Tensor:
        """Return this rank's part of a value that every rank has computed in full."""
        return value / dist.get_world_size()

    def gather(self, rows: Tensor) -> Tensor:
        """Return the rows of all ranks' images, in order. Gradient flows back."""
        return collectives.gather_rows(rows, self.batch_size)

    def average(self, rows: Tensor) -> Tensor:
        """Return the mean row of all ranks' images, without gathering them. Gradient flows back."""
        return collectives.total(rows.sum(0)) / self.batch_size

    def places(self, device: torch.device) -> Tensor:
        """Return where this rank's images are among the gathered rows."""
        mine = collectives.my_share(self.batch_size)
        return torch.arange(mine.start, mine.stop, device=device)


@dataclass(frozen=True)
class NoSettings:
    pass


class Method(nn.Module, ABC):
    """An encoder, and all else that it takes to train it. Checkpoints hold every parameter and
    buffer, so a teacher or a centre needs no more than to be one."""

    Config: Any = NoSettings
    """A dataclass of its own settings, which stand under `method.` in a recipe."""

    view_counts: ClassVar[range] = range(1, 1000)
    """How many views of the main group it can take."""

    multi_crop: ClassVar[bool] = True
    """Whether it uses `views.groups`."""

    classifies: bool = False
    """Whether `head` maps features to classes, and is scored in place of kNN and a probe."""

    evaluated: ClassVar[Role] = "student"
    """Whose encoder its authors evaluate. The teacher is the method's `Teacher`."""

    starts_as: ClassVar[Start] = "usual"
    """Whose way of drawing the encoder's first weights it takes."""

    fused: ClassVar[tuple[str, ...]] = ()
    """The names of its functions to compile, where the model is compiled block by block."""

    against_collapse: ClassVar[str] = "Lower optim.lr."
    """What to advise if the features collapse."""

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.recipe, self.classes = recipe, list(classes)
        self.config: Any = self._settings()
        self._check_views()
        self.backbone = adapter_for(recipe.model.backbone)(recipe.model, recipe.views, recipe.run)
        self.backbone.start_as(self.starts_as)
        self.encoder = self.backbone.module
        """This is the student's. Of all the method's parts, only `scored_encoder` is exported."""

        views = recipe.views
        self.width = self._width(views.size, "views.size")
        others = {group.size: "views.groups" for group in views.by_group().values()}
        for size, key in ({views.scored.size: "views.eval_size"} | others).items():
            if size != views.size and self._width(size, key) != self.width:
                raise InputError(f"{key} has a size of {size}, which gives other features.")
        if recipe.train.freeze_encoder:
            self.encoder.requires_grad_(False)
        elif recipe.train.last_blocks:
            freeze_all_but_the_last(self.encoder, recipe.train.last_blocks)
        self._anchor = Anchor(self.encoder) if recipe.train.anchor else None

    def __call__(self, batch: Batch) -> Outputs:
        outputs: Outputs = super().__call__(batch)
        if self._anchor is None:
            return outputs
        return outputs | {"anchor": self._anchor(batch.views, outputs["features"])}

    def whole_loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        """Return the metrics of `loss`, with the term of `train.anchor` added."""
        metrics = self.loss(outputs, labels, step)
        if self._anchor is None:
            return metrics
        moved = step.mean(outputs["anchor"])
        return metrics | {
            "loss": metrics["loss"] + self.recipe.train.anchor * moved,
            "anchor": moved,
        }

    @property
    def network(self) -> Role:
        """Whose encoder is scored and exported."""
        given = self.recipe.eval.network
        return self.evaluated if given == "auto" else given

    @property
    def teachers(self) -> list[Teacher]:
        return [each for each in self.modules() if isinstance(each, Teacher)]

    @property
    def scored_encoder(self) -> nn.Module:
        if self.network == "student":
            return self.encoder
        if not self.teachers:
            name = self.recipe.train.objective
            raise InputError(
                f"train.objective={name} has no teacher to score. Set eval.network=student."
            )
        return self.teachers[0].encoder

    @property
    def scored_in_words(self) -> str:
        """Words for a message, such as "the teacher's encoder"."""
        return f"the {self.network}'s encoder" if self.teachers else "the encoder"

    @abstractmethod
    def forward(self, batch: Batch) -> Outputs:
        """Return what the loss needs, and the encoder's "features", as (images, views, width).
        Any "projections" of that shape are watched for a collapse too.

        With chunks it runs twice, so it must change nothing but batch norm's statistics. It may be
        compiled, and run in a lower precision.
        """

    @abstractmethod
    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        """Return "loss" and any other metric. `outputs` are in fp32 or fp64, and an image with no
        label has -1."""

    def after_step(self, outputs: Outputs, step: Step) -> None:
        """Move a teacher, a centre or prototypes. This runs once after each update, without
        gradient."""

    def rates(self, step: Step) -> dict[str, float]:
        """Return the learning rate of each part that has its own, by name. 0 freezes it."""
        return {}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.recipe.train.freeze_encoder:
            self.encoder.eval()
        if self.recipe.train.batch_norm == "frozen":
            for layer in self.modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()
        return self

    def start_over(self) -> None:
        """Make each copy of the encoder like it again, once it has been given its first weights."""
        for teacher in self.teachers:
            teacher.start_over()
        if self._anchor is not None:
            self._anchor.encoder.load_state_dict(self.encoder.state_dict())

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                "the checkpoint's weights don't fit this recipe's method, model or classes.\n"
                "To start from its encoder alone, choose a new run.dir, and set model.weights."
            ) from None

    def transformer(self, encoder: nn.Module | None = None) -> Transformer:
        """Return the parts of the encoder, or of a copy of it, for a method that needs a ViT."""
        found = transformer_in(self.encoder if encoder is None else encoder)
        if found is None:
            raise InputError(
                f"train.objective={self.recipe.train.objective} needs a plain vision transformer, "
                f"and {self.recipe.model.backbone} is none.\nTry model.backbone=vit."
            )
        return found

    def _settings(self) -> Any:
        given = {
            f"method.{name}": list(text) if isinstance(text, tuple) else text
            for name, text in self.recipe.method.items()
        }
        for key in given:
            if not schema.field_types(self.Config):
                raise SettingError(key, f"is set, but {self.recipe.train.objective} has no keys.")
            schema.type_of(self.Config, key, "method.")
        return schema.build(self.Config, given, "method.")

    def _check_views(self) -> None:
        views, name, counts = self.recipe.views, self.recipe.train.objective, self.view_counts
        if views.per_image not in counts:
            needed = f"{counts.start}{' or more' * (len(counts) > 1)}"
            raise InputError(
                f"an image gives {views.per_image} views, and train.objective={name} takes "
                f"{needed}.\nSet views.count."
            )
        if len(views.by_group()) > 1 and not self.multi_crop:
            raise InputError(
                f"train.objective={name} would not use views.groups.\nSet their count to 0."
            )

    def _width(self, size: int, key: str) -> int:
        name, shape = (
            self.recipe.model.backbone,
            replace(self.recipe.views, size=size, groups={}).shape,
        )
        transformer = transformer_in(self.encoder)
        if transformer and size != self.backbone.size:
            vit.check_patches(size, transformer.embedding.stride[0], key)
        try:
            with torch.no_grad():
                features = encode(self.encoder.eval(), torch.zeros(1, 1, *shape))
        except (RuntimeError, AssertionError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            if self.recipe.model.library.adapter == "own" and shape[0] != 3:
                key = "data.channels, or give its function an argument `channels` or `shape`"
            raise InputError(f"{name} can't take views of {shape}: {cause}\nSee {key}.") from None
        except AttributeError:
            features = torch.empty(0)
        if features.ndim != 3:
            raise InputError(f"{name} must give one tensor, shaped (images, features).")
        return features.shape[2]


def token_parameter(values: Tensor, recipe: TrainingRecipe) -> nn.Parameter:
    """With a token's three axes it counts as a weight, and is decayed as its authors' is."""
    return nn.Parameter(values[None, None] if recipe.train.edition > 1 else values)


class WithHead(Method):
    """A method with one head, through which all views go in one pass. That halves the collectives
    of batch norm."""

    multi_crop = False
    head: nn.Module

    def forward(self, batch: Batch) -> Outputs:
        features = encode(self.encoder, batch.views)
        projections = self.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return {"features": features, "projections": projections}
