"""Distillation: from the same view, predict a fixed teacher's features and its feature map."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Interval
from torch import Tensor, nn

from hpc.errors import InputError, SettingError
from hpc.settings.values import NonNegative
from pipelines.config import ViewsConfig
from pipelines.pixels import Pixels
from pipelines.rendering.views import statistics
from train.encoders.layers import flat
from train.encoders.maps import Encoded, encode_with_map
from train.methods.method import Batch, Method, Metrics, Outputs, Step
from train.settings.recipe import TrainingRecipe
from train.settings.teacher import FixedTeacher


class Distill(Method):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        teacher: str | None = None
        """A released model, a run, one of its checkpoints, or an export."""

        teacher_size: Annotated[int, Interval(ge=8, le=4096)] | None = None
        """Each view is resized to this side for the teacher. Unset: the size of its scores."""

        patch_weight: NonNegative = 1.0
        """Weighs the loss on the feature maps. It is left out if either model has no map."""

    multi_crop = False

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        if not recipe.teacher:
            raise SettingError("method.teacher", "must name a released model, a run or an export.")
        self.fixed_teacher = Frozen(recipe, recipe.teacher, self.config.teacher_size)
        self.head = nn.Linear(self.width, self.fixed_teacher.width)
        own, theirs = _traced(self), _traced(self.fixed_teacher)
        self._layers, self.patch_head = (own.layer, theirs.layer), None
        if self.config.patch_weight and own.map is not None and theirs.map is not None:
            self.patch_head = nn.Linear(own.map.shape[3], theirs.map.shape[3])

    def forward(self, batch: Batch) -> Outputs:
        views, shape, teacher = flat(batch.views), batch.views.shape[:2], self.fixed_teacher
        own = encode_with_map(self.encoder, views, self._layers[0])
        theirs = encode_with_map(teacher.encoder, teacher.input_for(views), self._layers[1])
        outputs = {
            "features": own.features,
            "class_losses": _distances(self.head(own.features), theirs.features, views.dtype),
        }
        if self.patch_head is not None and own.map is not None and theirs.map is not None:
            targets = _resized(theirs.map.permute(0, 3, 1, 2).to(views.dtype), own.map.shape[1])
            losses = _distances(self.patch_head(own.map), targets.permute(0, 2, 3, 1), views.dtype)
            outputs["patch_losses"] = losses.mean((1, 2))
        return {name: each.unflatten(0, shape) for name, each in outputs.items()}

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        loss = step.mean(outputs["class_losses"])
        if "patch_losses" not in outputs:
            return {"loss": loss}
        patches = step.mean(outputs["patch_losses"])
        return {
            "loss": loss + self.config.patch_weight * patches,
            "class": loss,
            "patches": patches,
        }


class Frozen(Method):
    """The teacher is built and given its weights as any method's encoder is, and never trained."""

    scale: Tensor
    shift: Tensor

    def __init__(self, student: TrainingRecipe, teacher: FixedTeacher, size: int | None) -> None:
        views = ViewsConfig(size=size or teacher.size, pixels=teacher.pixels)
        recipe = replace(
            student,
            model=replace(teacher.model, drop_path=0.0),
            views=views,
            train=replace(student.train, freeze_encoder=True, anchor=0.0),
            method={},
        )
        try:
            super().__init__(recipe)
        except InputError as error:
            text = str(error).replace("views.size", "method.teacher_size")
            raise type(error)(f"method.teacher: {text}") from None
        mean, std = (tuple(x / 255 for x in each) for each in statistics(student.views))
        own = replace(student.views.pixels, mean=mean, std=std)
        (offset, unit), (their_offset, their_unit) = map(_in_raw_values, (own, teacher.pixels))
        self.register_buffer("scale", unit / their_unit, persistent=False)
        self.register_buffer("shift", (offset - their_offset) / their_unit, persistent=False)

    def input_for(self, views: Tensor) -> Tensor:
        """Bring the student's views to the teacher's normalisation and size."""
        return _resized((views * self.scale + self.shift).to(views.dtype), self.recipe.views.size)

    def forward(self, batch: Batch) -> Outputs:
        raise TypeError("only the encoder of a fixed teacher is called")

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        raise TypeError("a fixed teacher is not trained")


def _in_raw_values(pixels: Pixels) -> tuple[Tensor, Tensor]:
    """Return for each channel the value that a model sees as 0, and how much more it sees as 1."""
    black, white = torch.tensor(pixels.range or [(0, 1)], dtype=torch.float64).T
    mean, std = torch.tensor([pixels.mean, pixels.std], dtype=torch.float64)
    return (black + mean * (white - black))[:, None, None], (std * (white - black))[:, None, None]


def _traced(model: Method) -> Encoded:
    with torch.no_grad():
        return encode_with_map(model.encoder, torch.zeros(1, *model.recipe.views.shape))


def _resized(planes: Tensor, side: int) -> Tensor:
    if planes.shape[-1] == side:
        return planes
    return F.interpolate(planes, side, mode="bicubic", antialias=True)


def _distances(predicted: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    return 1 - F.cosine_similarity(predicted.to(dtype), targets.to(dtype), dim=-1)
