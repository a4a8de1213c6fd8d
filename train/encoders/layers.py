"""The pieces that several methods share."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from hpc.errors import SettingError
from hpc.settings.values import Share
from train.encoders import dropout
from train.encoders.libraries import transformer_in
from train.settings.model_config import ModelConfig


def encode(encoder: nn.Module, views: Tensor) -> Tensor:
    """Return (images, views, width) for a group of views, from one pass. A ViT takes any size."""
    features = at_any_size(encoder, flat(views))
    return features.reshape(*views.shape[:2], *features.shape[1:])


def at_any_size(module: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Call a module. If it is a ViT with another grid of patches, its positions are resampled."""
    transformer = transformer_in(module)
    if transformer and transformer.side(rows.shape[-1]) ** 2 != transformer.positions.shape[1]:
        return transformer.features(rows)
    return module(rows)


def flat(views: Tensor) -> Tensor:
    """Return (images * views, channels, size, size), with the channels last in memory."""
    if views.ndim != 5:  # They are rows, and not images.
        return views.flatten(0, 1)
    return views.permute(0, 1, 3, 4, 2).flatten(0, 1).contiguous().permute(0, 3, 1, 2)


def each_view(module: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
    """Run a module on one view of the images at a time, so that batch norm keeps the views apart.

    `views` and the result both start with the axes (images, views).
    """
    is_pixels = views.ndim == 5
    parts = (flat(view) if is_pixels else view[:, 0] for view in views.split(1, dim=1))
    return torch.stack([at_any_size(module, part) for part in parts], 1)


def mlp(
    widths: Sequence[int], *, norm: bool = True, activation: Callable[[], nn.Module] = nn.ReLU,
    last_bias: bool = False,
) -> nn.Sequential:  # fmt: skip
    """Return linear layers through these widths. Each hidden one has batch norm and an activation.

    With `norm`, no layer has a bias, except the last one if `last_bias` is set.
    """
    layers: list[nn.Module] = []
    for number, (before, after) in enumerate(pairwise(widths), 2):
        linear = nn.Linear(before, after, bias=not norm or (last_bias and number == len(widths)))
        layers += [linear, nn.BatchNorm1d(after) if norm else nn.Identity(), activation()]
    return nn.Sequential(*layers[:-2])


def head_widths(config: ModelConfig, width: int) -> list[int]:
    if not config.head_layers:
        raise SettingError("model.head_layers", "is 0, but this method needs a head.")
    return [width, *[config.head_width or width] * (config.head_layers - 1), config.head_out]


def projector(config: ModelConfig, width: int, *, last_bias: bool = False) -> nn.Sequential:
    """Return the head that the recipe's `model.head_*` keys describe."""
    return mlp(head_widths(config, width), norm=config.head_norm, last_bias=last_bias)


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    momentum: Share = 0.996
    """How much of itself the teacher keeps at a step, at the start of the run."""

    final_momentum: Share = 1.0
    """The momentum goes to this along a cosine."""


class Teacher(nn.Module):
    """A moving average of an encoder and its head. It has its own batch norm statistics, and no
    dropout."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self._student = (encoder, head)  # In a tuple, they don't count as its own parts.
        self.encoder, self.head = copy.deepcopy(self._student)
        self.requires_grad_(False)
        dropout.turn_off(self)

    def follow(self, momentum: float) -> None:
        student = chain.from_iterable(part.parameters() for part in self._student)
        pairs = list(zip(self.parameters(), student, strict=True))
        for kind in {type(own) for own, _ in pairs}:  # One call can't mix sharded and plain ones.
            own, theirs = zip(*(pair for pair in pairs if type(pair[0]) is kind), strict=True)
            torch._foreach_lerp_(own, theirs, 1 - momentum)

    def start_over(self) -> None:
        """Become the student again, once that has been given its first weights."""
        self.encoder.load_state_dict(self._student[0].state_dict())


def across_views(targets: Tensor, logits: Tensor) -> Tensor:
    """Return each image's mean cross-entropy from a view's targets to every other view's logits.

    Both are (images, views, outputs). The targets are those of the first views.
    """
    pairs = -targets @ logits.log_softmax(-1).mT
    same_view = pairs.diagonal(dim1=1, dim2=2).sum(1)
    return (pairs.sum((1, 2)) - same_view) / (targets.shape[1] * (logits.shape[1] - 1))


def evenness(targets: Tensor) -> Tensor:
    """Return each distribution's entropy, as a share of the most that it could be."""
    entropies: Tensor = torch.special.entr(targets).sum(-1)
    return entropies / math.log(targets.shape[-1])
