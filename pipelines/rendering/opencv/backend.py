"""Rendering views on the host with OpenCV, in a worker process for each core."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch

from pipelines.decoding.images import BadImage, Sample
from pipelines.rendering.interface import Matrices, Order, OrderShape, Warp
from pipelines.rendering.opencv import any_bands, per_image, resampling, workers
from pipelines.rendering.opencv.resampling import Pixels

ORDERS_AHEAD = 2


def render(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[torch.Tensor]:
    """The views stay on the host, and those of photos are uint8."""
    pinned = shape.device.type == "cuda"
    run = partial(by_workers, row=shape.row, threads=shape.threads, pinned=pinned)
    resize = resampling.choose(shape.first_edition)
    if shape.levels:  # The workers do both stages, since the fixations are known beforehand.
        fixations = partial(per_image.fixations, sides=shape.levels, resize=resize)
        return run(fixations, ([order.samples, order.views] for order in orders))
    columns = ([order.samples, *vars(order.views).values()] for order in orders)
    if shape.pixels.are_photos:
        return run(partial(per_image.crops, sizes=shape.sizes, resize=resize), columns)
    crops = partial(any_bands.crops, sizes=shape.sizes, pixels=shape.pixels)
    return run(crops, columns, dtype=torch.float)


def pyramids(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[Warp]:
    sides, columns = shape.levels, ([order.samples] for order in orders)
    resize, row = resampling.choose(shape.first_edition), [3 * sum(n**2 for n in sides)]
    pyramid = partial(per_image.pyramid, sides=sides, resize=resize)
    for packed in by_workers(pyramid, columns, row, shape.threads, pinned=False):
        yield partial(_warp, [per_image.levels_in(each, sides) for each in packed.numpy()], shape)


def _warp(
    images: Sequence[Sequence[Pixels]], shape: OrderShape, matrices: Matrices
) -> torch.Tensor:
    windows = np.empty((len(images), shape.size, shape.size, 3 * len(matrices)), np.uint8)
    for number, levels in enumerate(images):
        per_image.cut_windows(levels, matrices[:, number], out=windows[number])
    return torch.from_numpy(windows).to(shape.device).float()


def decodes(sample: Sample, device: torch.device) -> bool:
    try:
        per_image.decode(sample)
    except BadImage:
        return False
    return True


def by_workers(
    function: Callable[..., None], orders: Iterator[Sequence[workers.Column]],
    row: Sequence[int], threads: int, *, pinned: bool, dtype: torch.dtype = torch.uint8,
) -> Iterator[torch.Tensor]:  # fmt: skip
    """Yield a tensor for each order, in which `function` has filled a row for each image."""
    begun: deque[tuple[torch.Tensor, list[Future[None]]]] = deque()

    def oldest() -> torch.Tensor:
        for part in begun[0][1]:
            part.result()
        return begun.popleft()[0]

    try:
        for columns in orders:
            out = torch.empty(len(columns[0]), *row, dtype=dtype, pin_memory=pinned)
            begun.append((out, workers.fill(out.numpy(), function, columns, threads)))
            # Orders of large images are short, and it takes more of them to keep all workers busy.
            if len(begun) > ORDERS_AHEAD and sum(len(parts) for _, parts in begun) > threads:
                yield oldest()
        while begun:
            yield oldest()
    finally:
        for _, parts in begun:
            for part in parts:
                part.cancel()
