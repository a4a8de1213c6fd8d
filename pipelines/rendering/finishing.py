"""The last changes to training views. They are made on the model's device, for every backend."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hpc.errors import InputError
from pipelines.config import ViewsConfig
from pipelines.rendering.views import Floats

Transform = Callable[[Tensor, Tensor], Tensor]

USERS_DRAWS = 16
DRAWS_PER_VIEW = 2 + USERS_DRAWS


def changes_any(config: ViewsConfig) -> bool:
    return bool(config.vertical_flip_probability or config.quarter_turns or config.transform)


def finished(
    views: Tensor, config: ViewsConfig, uniforms: Floats, transform: Transform | None
) -> Tensor:
    """`uniforms` has a row for each view."""
    flipped = uniforms[:, 0] < config.vertical_flip_probability
    turns = (4 * uniforms[:, 1]).astype(int) * config.quarter_turns
    # Any flip and turn is a swap of the two axes or none, followed by a flip of each or none.
    swapped = turns % 2 == 1
    upside_down = np.isin(turns, (1, 2)) ^ (flipped & ~swapped)
    mirrored = np.isin(turns, (2, 3)) ^ (flipped & swapped)
    numbers = np.column_stack([swapped, upside_down, mirrored, uniforms[:, 2:]])
    drawn = torch.tensor(numbers, dtype=torch.float32)
    if views.is_cuda:  # From pinned memory, the copy does not wait for the GPU.
        drawn = drawn.pin_memory().to(views.device, non_blocking=True)

    changes = (lambda x: x.mT, lambda x: x.flip(2), lambda x: x.flip(3))
    for column, change in enumerate(changes):
        if numbers[:, column].any():
            views = torch.where(drawn[:, column, None, None, None] == 0, views, change(views))
    if transform is None:
        return views
    result = transform(views, drawn[:, len(changes) :])
    if not isinstance(result, Tensor) or result.shape != views.shape:
        raise InputError(
            f"views.transform is {config.transform}, which must return a tensor of the shape that "
            f"it was given, {tuple(views.shape)}."
        )
    return result
