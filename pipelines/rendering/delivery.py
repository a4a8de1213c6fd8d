"""Bringing views that were rendered on the host to the model: sent first, and normalised there."""

import contextlib
import math
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

import numpy as np
import torch

from pipelines.reading.reader import in_background
from pipelines.rendering.interface import OrderShape

VALUES_IN_A_CACHE = 2**18
"""A CPU normalises about so many at a time, so that its three passes stay in its cache."""

_T = TypeVar("_T")


def uploaded(
    batches: Iterator[tuple[_T, torch.Tensor]], device: torch.device
) -> Iterator[tuple[_T, torch.Tensor]]:
    """Make each tensor on a thread of its own, and copy it to the GPU on a stream of its own.

    So the copy overlaps the step before, and only the GPU ever waits for it.
    """

    def sent() -> Iterator[tuple[_T, torch.Tensor, torch.cuda.Event]]:
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and pinning would open it.
        for label, tensor in batches:
            with torch.cuda.stream(side):
                copy = tensor.pin_memory().to(device, non_blocking=True)
            yield label, copy, side.record_event()

    side = _side_stream(device)
    with contextlib.closing(in_background(sent(), depth=1)) as copies:
        for label, copy, arrived in copies:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(arrived)
            # Without this, the next copy could reuse the memory while the step still reads it.
            copy.record_stream(stream)
            yield label, copy


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, because torch keeps a separate pool of memory for each stream."""
    return torch.cuda.Stream(device)


def normalized(views: torch.Tensor, shape: OrderShape) -> torch.Tensor:
    """Return float32 for uint8 that is shaped (..., width, channels)."""
    # A CPU vectorises along the last axis, so make that a whole row and not one pixel.
    rows = views.flatten(-2)
    mean, std = _statistics(shape.mean, shape.std, rows.shape[-1], views.device)
    if rows.is_cuda:
        return torch.sub(rows, mean).div_(std).view(views.shape)
    # NumPy asks the kernel for huge pages, which are four times as fast to fill.
    out = torch.from_numpy(np.empty(rows.shape, np.float32))
    images = max(1, VALUES_IN_A_CACHE // math.prod(rows.shape[1:]))
    for part, given in zip(out.split(images), rows.split(images), strict=True):
        part.copy_(given).sub_(mean).div_(std)
    return out.view(views.shape)


@cache
def _statistics(
    mean: tuple[float, ...], std: tuple[float, ...], length: int, device: torch.device
) -> torch.Tensor:
    """These are kept, because sending them to a GPU makes the host wait."""
    return torch.tensor([mean, std], device=device).repeat(1, length // 3)
