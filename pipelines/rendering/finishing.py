"""The last changes to training views. They are made on the model's device, for every backend."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hpc.errors import InputError
from pipelines.config import ViewsConfig
from pipelines.rendering.views import Floats, statistics

Transform = Callable[[Tensor, Tensor], Tensor]

USERS_DRAWS, STAIN_DRAWS = 16, 6
DRAWS_PER_VIEW = 2 + USERS_DRAWS + STAIN_DRAWS

STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""How much red, green and blue haematoxylin, eosin and DAB absorb (Ruifrok and Johnston, 2001)."""


def changes_any(config: ViewsConfig) -> bool:
    turns = config.vertical_flip_probability or config.quarter_turns
    return bool(turns or config.stain_jitter or config.transform)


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
    numbers = np.column_stack([swapped, upside_down, mirrored, uniforms[:, 2:-STAIN_DRAWS]])
    drawn = _beside(views, numbers)

    changes = (lambda x: x.mT, lambda x: x.flip(2), lambda x: x.flip(3))
    for column, change in enumerate(changes):
        if numbers[:, column].any():
            views = torch.where(drawn[:, column, None, None, None] == 0, views, change(views))
    if config.stain_jitter:
        views = _restained(views, config, uniforms[:, -STAIN_DRAWS:])
    if transform is None:
        return views
    result = transform(views, drawn[:, len(changes) :])
    if not isinstance(result, Tensor) or result.shape != views.shape:
        raise InputError(
            f"views.transform is {config.transform}, which must return a tensor of the shape that "
            f"it was given, {tuple(views.shape)}."
        )
    return result


def _restained(views: Tensor, config: ViewsConfig, uniforms: Floats) -> Tensor:
    """Optical density is linear in the stains, so a matrix and an offset change their amounts."""
    if views.shape[1] != 3:
        raise InputError(f"views.stain_jitter needs three colours, and not {config.pixels}.")
    gains, offsets = np.split(config.stain_jitter * (2 * uniforms[:, None] - 1), 2, axis=2)
    matrices = _beside(views, np.linalg.inv(STAINS) * (1 + gains) @ STAINS)
    mean, std = _beside(views, np.array(statistics(config)) / 255)
    colours = views.permute(0, 2, 3, 1).flatten(1, 2) * std + mean
    densities = -colours.clamp(1 / 255, 1).log() @ matrices + _beside(views, offsets / 5 @ STAINS)
    restained: Tensor = ((-densities).exp().clamp(max=1) - mean) / std
    return restained.mT.reshape(views.shape).contiguous(memory_format=torch.channels_last)


def _beside(views: Tensor, numbers: Floats) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    own = torch.tensor(numbers, dtype=torch.float32)
    return own.pin_memory().to(views.device, non_blocking=True) if views.is_cuda else own
