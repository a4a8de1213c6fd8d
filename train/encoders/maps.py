"""The last feature map of any encoder: a ViT's patch features, or the last grid of another's."""

import contextlib
import math
from typing import Any, NamedTuple

from torch import Tensor, nn

from train.encoders.libraries import transformer_in

MOST_PREFIX = 8
"""A sequence is a grid if no more than so many class tokens and registers come before a square."""


class Encoded(NamedTuple):
    features: Tensor
    map: Tensor | None
    """It is shaped (views, rows, columns, width). Some encoders have none."""

    layer: str | None = None
    """The name of the layer that gave the map, unless the encoder is a plain ViT."""


def encode_with_map(encoder: nn.Module, views: Tensor, layer: str | None = None) -> Encoded:
    """Given the `layer` of an earlier call, only that one is watched."""
    if (transformer := transformer_in(encoder)) is not None:
        side = transformer.side(views.shape[-1])
        tokens = transformer.run(transformer.placed(transformer.patches(views)))
        return Encoded(transformer.pool(tokens), tokens[:, -(side**2) :].unflatten(1, (side, side)))
    last: list[Any] = [None, None]

    def watcher(name: str) -> Any:
        def watch(module: nn.Module, inputs: Any, output: Any) -> None:
            if (grid := _as_a_grid(output, len(views))) is not None:
                last[:] = grid, name

        return watch

    layers = encoder.named_modules() if layer is None else [(layer, encoder.get_submodule(layer))]
    with contextlib.ExitStack() as hooks:
        for name, module in layers:
            hooks.enter_context(module.register_forward_hook(watcher(name)))
        return Encoded(encoder(views), *last)


def _as_a_grid(output: Any, views: int) -> Tensor | None:
    """The views are square, so a map's two equal axes are its rows and columns."""
    found = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(found, Tensor) or found.ndim not in (3, 4) or len(found) != views:
        return None
    if found.ndim == 3:
        side = math.isqrt(found.shape[1])
        is_grid = side > 1 and found.shape[1] - side**2 <= MOST_PREFIX and found.shape[2] > 1
        return found[:, -(side**2) :].unflatten(1, (side, side)) if is_grid else None
    if found.shape[2] == found.shape[3]:
        return found.permute(0, 2, 3, 1) if found.shape[2] > 1 else None
    return found if found.shape[1] == found.shape[2] > 1 else None
