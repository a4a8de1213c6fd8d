"""Rendering views with DALI. The graph is the same on a GPU and a CPU, and draws no numbers."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, math, pipeline_def, types

from pipelines.views import MEAN, STD, Order, OrderShape, Views

_PARAMETERS = [field.name for field in fields(Views)]


def render(
    orders: Iterator[Order], shape: OrderShape, device: torch.device, threads: int
) -> Iterator[torch.Tensor]:
    """Yield each order as (images, views, height, width, 3). DALI works two orders ahead."""
    pipeline = graph(
        _inputs(orders, shape.views),
        shape,
        on_gpu=device.type == "cuda",
        batch_size=shape.images,
        device_id=device.index,
        num_threads=threads,
    )
    while True:
        try:
            (output,) = pipeline.run()
        except StopIteration:
            return
        # The default executor gives each batch a buffer of its own, so torch can keep it as is.
        yield torch.from_dlpack(output.as_tensor())


def _inputs(orders: Iterator[Order], views: int) -> Iterator[list[Any]]:
    for order in orders:
        yield [[sample.data for sample in order.samples]] + [
            np.ascontiguousarray(getattr(order.views, name)[:, view])
            for view in range(views)
            for name in _PARAMETERS
        ]


@pipeline_def(enable_conditionals=True)  # type: ignore[untyped-decorator]
def graph(inputs: Iterator[list[Any]], shape: OrderShape, on_gpu: bool) -> Any:
    count = len(_PARAMETERS)
    image, *parameters = fn.external_source(
        inputs, num_outputs=1 + shape.views * count, layout=["" if shape.encoded else "HWC"]
    )
    if shape.encoded:
        # affine: by default the decoder pins its threads, maybe to CPUs that the task doesn't have.
        device = "mixed" if on_gpu else "cpu"
        image = fn.decoders.image(image, device=device, output_type=types.RGB, affine=False)
    elif on_gpu:
        image = image.gpu()

    rendered = []
    for first in range(0, len(parameters), count):
        rendered.append(_view(image, shape.size, Views(*parameters[first : first + count])))
    return fn.stack(*rendered)


def _view(image: Any, size: int, given: Any) -> Any:
    view = fn.resize(
        image,
        roi_start=given.box[:2],
        roi_end=given.box[2:],
        size=[size, size],
        interp_type=types.INTERP_CUBIC,
        antialias=True,
    )
    # Added by arithmetic: as an argument of coord_transform it would have to leave the GPU.
    offset = fn.reductions.sum(fn.reductions.mean(view, axes=[0, 1]) * given.lift)
    view = math.clamp(fn.coord_transform(view, M=given.color) + offset, 0.0, 255.0)
    if given.blur_window > 1:
        view = fn.gaussian_blur(view, sigma=given.blur_sigma, window_size=given.blur_window)
    return fn.crop_mirror_normalize(
        view, mirror=given.flip, mean=MEAN, std=STD, output_layout="HWC"
    )
