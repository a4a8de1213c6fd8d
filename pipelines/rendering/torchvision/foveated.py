"""The two stages of foveation, with torch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torchvision.transforms.v2.functional import resize

from pipelines.decoding.images import Sample
from pipelines.rendering.foveation import Warp
from pipelines.rendering.torchvision.crops import pixels_of
from pipelines.rendering.views import OrderShape

MOST_GPU_SHRINKING = 150
"""The two axes' factors, added. Near 186, CUDA's antialiasing runs out of shared memory."""


def pyramids(
    batches: Iterator[list[Sample]], shape: OrderShape, sides: Sequence[int],
    device: torch.device, threads: int,
) -> Iterator[Warp]:  # fmt: skip
    with ThreadPoolExecutor(threads) as pool:
        for samples in batches:
            images = pixels_of(samples, device, pool)
            levels = [torch.stack([_resized(image, n) for image in images]) for n in sides]
            yield partial(_warp, levels, shape.size)


def _resized(image: torch.Tensor, side: int) -> torch.Tensor:
    shrunk: torch.Tensor = resize(
        image.cpu() if sum(image.shape[1:]) > MOST_GPU_SHRINKING * side else image, [side, side]
    )
    return shrunk.to(image.device)


def _warp(levels: Sequence[torch.Tensor], size: int, matrices: NDArray[np.float32]) -> torch.Tensor:
    device = levels[0].device
    y, x = torch.meshgrid([torch.arange(size, device=device) + 0.5] * 2, indexing="ij")
    centers = torch.stack([x, y, torch.ones_like(x)], -1)[:, :, None]
    windows = []
    for level, matrix in zip(levels, torch.from_numpy(matrices).to(device), strict=True):
        # Not a matrix product: TF32 would put a point off by a third of a pixel.
        grid = (matrix[:, None, None] * centers).sum(-1) * 2 / level.shape[-1] - 1
        windows.append(F.grid_sample(level.float(), grid, align_corners=False))
    return torch.cat(windows, 1).permute(0, 2, 3, 1)
