"""Decoding with DALI: by nvJPEG and the card's JPEG hardware on a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, types

from pipelines.decoding.images import Sample

Hints = Mapping[str, int] | None
"""The GPU decoder's memory settings. None for a graph that runs on the CPU."""

MOST_PREALLOCATED = 2**30
LEAST_PADDING, MOST_PADDING = 2**20, 2**26
"""The bounds of the decoder's buffer for each thread, in bytes."""


def memory_hints(samples: Sequence[Sample], device: torch.device) -> Hints:
    """Size the decoder's buffers from a first batch, since growing one later stalls the GPU."""
    if device.type != "cuda":
        return None
    height, width = np.quantile([(each.height, each.width) for each in samples], 0.95, axis=0)
    shrink = min(1.0, (MOST_PREALLOCATED / (3 * height * width * len(samples))) ** 0.5)
    coefficients = 6 * height * width  # two bytes for each channel of each pixel
    padding = int(np.clip(2 * coefficients, LEAST_PADDING, MOST_PADDING))
    return {
        "preallocate_height_hint": int(height * shrink),
        "preallocate_width_hint": int(width * shrink),
        "device_memory_padding": padding,
        "host_memory_padding": padding // 2,
    }


def decoded(image: Any, encoded: bool, hints: Hints) -> Any:
    if not encoded:
        return image if hints is None else image.gpu()
    if hints is None:
        return fn.decoders.image(image, device="cpu", output_type=types.RGB)
    return fn.decoders.image(
        image,
        device="mixed",
        output_type=types.RGB,
        # With True, the decoder would pin its threads, maybe to CPUs that the task does not have.
        affine=False,
        # Every decoder on a CPU interpolates a JPEG's colours. By default nvJPEG repeats them.
        jpeg_fancy_upsampling=True,
        **hints,
    )
