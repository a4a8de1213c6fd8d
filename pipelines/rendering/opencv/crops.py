"""Rendering views on the host with OpenCV, in a worker process for each core."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from pipelines.decoding.images import BadImage, Sample
from pipelines.rendering.opencv import any_bands, per_image, workers
from pipelines.rendering.views import Order, OrderShape

ORDERS_AHEAD = 2


def render(
    orders: Iterator[Order], shape: OrderShape, device: torch.device, threads: int
) -> Iterator[torch.Tensor]:
    """Yield each batch's views on the host, shaped (images, *shape.row). Photos are uint8."""
    columns = ([order.samples, *vars(order.views).values()] for order in orders)
    crops, dtype = partial(per_image.crops, sizes=shape.sizes), torch.uint8
    if not shape.pixels.are_photos:
        crops, dtype = partial(any_bands.crops, sizes=shape.sizes, pixels=shape.pixels), torch.float
    return by_workers(crops, columns, shape.row, threads, pinned=device.type == "cuda", dtype=dtype)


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
