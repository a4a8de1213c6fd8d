"""Splitting a batch of large images into pieces, so that memory does not grow with the batch.

Each piece is read, decoded and rendered like a small batch, and only its views are kept. An image's
views don't depend on its neighbours, so the batch is the same however it is split.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pipelines.decoding.images import BadImage
from pipelines.pixels import Pixels
from pipelines.reading.feed import Picked
from pipelines.rendering.interface import Matrices, Warp
from pipelines.stores.interface import Source

FILE_BYTES, PIXEL_BYTES = 2**26, 2**29
"""The most that a piece should take, as files and decoded. About ten pieces are under way."""

LARGEST_PIECE = 64
"""If more images than this fit in a piece, they are not large, and batches stay whole."""

SAMPLED = 16

_T = TypeVar("_T")


def images_in_a_piece(source: Source, pixels: Pixels) -> int | None:
    """Estimate the size of a piece from a few images. None means that batches stay whole."""
    shares: list[float] = []
    for index in np.linspace(0, len(source) - 1, 0 if source.in_memory else SAMPLED, dtype=int):
        index = min(index, len(shares)) if source.chunks else index  # One chunk will do.
        with contextlib.suppress(BadImage):
            data, height, width = source.read(int(index), pixels)
            shares.append(max(data.nbytes / FILE_BYTES, 3 * height * width / PIXEL_BYTES))
        if sum(shares) > 1:  # They are large, and slow to read.
            break
    fitting = int(len(shares) / sum(shares)) if shares else LARGEST_PIECE
    return max(1, fitting) if fitting < LARGEST_PIECE else None


def joined(
    pieces: Iterator[tuple[Picked, _T]], join: Callable[[list[_T], list[int]], _T]
) -> Iterator[tuple[Picked, _T]]:
    """Yield whole batches, without their files. `join` gets the outputs and their lengths."""
    held: list[tuple[NDArray[np.int64], NDArray[np.int64], _T]] = []
    bad: dict[str, str] = {}
    for piece, output in pieces:
        held.append((piece.planned, piece.indices, output))
        bad |= piece.bad
        if piece.is_last:
            planned, indices, outputs = map(list, zip(*held, strict=True))
            whole = Picked(piece.key, np.concatenate(planned), np.concatenate(indices), [], bad)
            held, bad = [], {}
            yield whole, join(outputs, list(map(len, planned))) if outputs[1:] else output


def join_views(views: list[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
    return torch.cat(views)


def join_warps(warps: list[Warp], lengths: Sequence[int]) -> Warp:
    def warp(matrices: Matrices) -> torch.Tensor:
        parts = map(np.ascontiguousarray, np.split(matrices, np.cumsum(lengths)[:-1], axis=1))
        return torch.cat([each(part) for each, part in zip(warps, parts, strict=True)])

    return warp
