"""The two stages of foveation, with OpenCV."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from pipelines.decoding.images import Sample
from pipelines.rendering.foveation import Warp
from pipelines.rendering.opencv import per_image
from pipelines.rendering.opencv.crops import by_workers
from pipelines.rendering.opencv.resampling import Pixels
from pipelines.rendering.views import OrderShape


def fixations(
    orders: Iterator[tuple[list[Sample], NDArray[np.float32]]], shape: OrderShape,
    sides: Sequence[int], device: torch.device, threads: int,
) -> Iterator[torch.Tensor]:  # fmt: skip
    """Do both stages in the workers, for fixations that are known beforehand.

    An order's matrices are (image, fixation, level, 2, 3). Its views are uint8 on the host.
    """
    row = (shape.views, shape.size, shape.size, 3 * len(sides))
    render = partial(per_image.fixations, sides=sides)
    return by_workers(render, orders, row, threads, pinned=device.type == "cuda")


def pyramids(
    batches: Iterator[list[Sample]], shape: OrderShape, sides: Sequence[int],
    device: torch.device, threads: int,
) -> Iterator[Warp]:  # fmt: skip
    render, row = partial(per_image.pyramid, sides=sides), [3 * sum(n**2 for n in sides)]
    for packed in by_workers(render, ([each] for each in batches), row, threads, pinned=False):
        levels = [per_image.levels_in(image, sides) for image in packed.numpy()]
        yield partial(_warp, levels, shape.size, device)


def _warp(
    images: Sequence[Sequence[Pixels]], size: int, device: torch.device,
    matrices: NDArray[np.float32],
) -> torch.Tensor:  # fmt: skip
    windows = np.empty((len(images), size, size, 3 * len(matrices)), np.uint8)
    for number, levels in enumerate(images):
        per_image.cut_windows(levels, matrices[:, number], out=windows[number])
    return torch.from_numpy(windows).to(device).float()
