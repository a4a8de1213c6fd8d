"""The two stages of foveation, as two DALI pipelines on one device."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import fn, pipeline_def, types

from pipelines.decoding.images import Sample
from pipelines.rendering.dali.crops import outputs
from pipelines.rendering.dali.decoding import Hints, decoded, memory_hints
from pipelines.rendering.foveation import Warp
from pipelines.rendering.views import OrderShape


def pyramids(
    batches: Iterator[list[Sample]], shape: OrderShape, sides: Sequence[int],
    device: torch.device, threads: int,
) -> Iterator[Warp]:  # fmt: skip
    if (first := next(batches, None)) is None:
        return
    on_gpu, hints = device.type == "cuda", memory_hints(first, device)
    options = {"batch_size": shape.images, "device_id": device.index, "num_threads": threads}
    files = ([sample.data for sample in samples] for samples in chain([first], batches))
    second = stage_two(len(sides), shape.size, on_gpu, prefetch_queue_depth=1, **options)
    for levels in outputs(stage_one(files, shape, sides, hints, **options)):
        yield partial(_warp, second, levels)


def _warp(pipeline: Any, levels: Sequence[Any], matrices: NDArray[np.float32]) -> torch.Tensor:
    inputs = {f"level{number}": level for number, level in enumerate(levels)}
    inputs |= {f"matrix{number}": matrix for number, matrix in enumerate(matrices)}
    (windows,) = pipeline.run(**inputs)
    return torch.from_dlpack(windows.as_tensor())


@pipeline_def  # type: ignore[untyped-decorator]
def stage_one(files: Iterator[Any], shape: OrderShape, sides: Sequence[int], hints: Hints) -> Any:
    image = fn.external_source(files, layout="" if shape.encoded else "HWC")
    image = decoded(image, shape.encoded, hints)
    return tuple(fn.resize(image, size=[side, side], antialias=True) for side in sides)


@pipeline_def  # type: ignore[untyped-decorator]
def stage_two(levels: int, size: int, on_gpu: bool) -> Any:
    device = "gpu" if on_gpu else "cpu"
    windows = [
        fn.warp_affine(
            fn.external_source(name=f"level{number}", device=device, no_copy=True),
            matrix=fn.external_source(name=f"matrix{number}"),
            size=[size, size],
            fill_value=0,
            dtype=types.FLOAT,
        )
        for number in range(levels)
    ]
    return fn.cat(*windows, axis=2)
