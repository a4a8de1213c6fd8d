"""Running DALI's graphs. DALI works two batches ahead."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from nvidia.dali import Pipeline, fn

from pipelines.decoding.images import Sample
from pipelines.rendering import foveation
from pipelines.rendering.dali.decoding import Hints, decoded, memory_hints
from pipelines.rendering.dali.graphs import graph, inputs_of, stage_one, stage_two
from pipelines.rendering.interface import Matrices, Order, OrderShape, Warp
from pipelines.rendering.views import Views


def render(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[torch.Tensor]:
    if shape.levels:
        return foveation.in_two_stages(pyramids, orders, shape)
    return _crops(orders, shape)


def _crops(orders: Iterator[Order[Views]], shape: OrderShape) -> Iterator[torch.Tensor]:
    if (first := next(orders, None)) is None:
        return
    inputs = (inputs_of(order, shape) for order in chain([first], orders))
    hints = memory_hints(first.samples, shape.device)
    for (output,) in _outputs(graph(inputs, shape, hints, **_options(shape))):
        # The default executor gives each batch a buffer of its own, so torch can keep it as is.
        yield torch.from_dlpack(output.as_tensor())


def pyramids(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[Warp]:
    if (first := next(orders, None)) is None:
        return
    on_gpu, hints = shape.device.type == "cuda", memory_hints(first.samples, shape.device)
    sides, options = shape.levels, _options(shape)
    files = ([sample.data for sample in order.samples] for order in chain([first], orders))
    second = stage_two(len(sides), shape.size, on_gpu, prefetch_queue_depth=1, **options)
    for levels in _outputs(stage_one(files, shape, sides, hints, **options)):
        yield partial(_warp, second, levels)


def _warp(pipeline: Any, levels: Sequence[Any], matrices: Matrices) -> torch.Tensor:
    inputs = {f"level{number}": level for number, level in enumerate(levels)}
    inputs |= {f"matrix{number}": matrix for number, matrix in enumerate(matrices)}
    (windows,) = pipeline.run(**inputs)
    return torch.from_dlpack(windows.as_tensor())


def _options(shape: OrderShape) -> dict[str, int]:
    return {
        "batch_size": shape.images,
        "device_id": shape.device.index,
        "num_threads": shape.threads,
    }


def _outputs(pipeline: Any) -> Iterator[Any]:
    """Run a pipeline until its input ends, which it says by raising StopIteration."""
    return iter(pipeline.run, None)


def decodes(sample: Sample, device: torch.device) -> bool:
    try:
        _decoder(device).run(file=[sample.data])
    except (RuntimeError, ValueError):
        _decoder.cache_clear()  # A pipeline is of no use after an error.
        return False
    return True


@cache
def _decoder(device: torch.device) -> Any:
    pipeline = Pipeline(1, num_threads=1, device_id=device.index, prefetch_queue_depth=1)
    with pipeline:
        hints: Hints = {} if device.type == "cuda" else None
        pipeline.set_outputs(decoded(fn.external_source(name="file"), True, hints))
    return pipeline
