"""Gradient caching computes a whole batch's loss, but keeps only one chunk's activations at a time.

Of K chunks, number k holds every K-th image of the global batch, from the k-th. So it holds the
same images on any number of ranks, and every rank has a part of it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

Forward = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]
"""A function that takes a chunk's views and its number, and returns its outputs and features. All
are shaped (images, views, ...). The same arguments must give the same result."""


class Chunked:
    def __init__(self, forward: Forward, views: torch.Tensor, chunks: int, first: int) -> None:
        """`first` is the position of this rank's first image in the global batch."""
        self._forward, self._views = forward, views
        self._parts = [slice((chunk - first) % chunks, None, chunks) for chunk in range(chunks)]

    @torch.no_grad()
    def outputs(self, model: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the whole batch's outputs, as a leaf for the loss, and its features."""
        before = [buffer.clone() for buffer in model.buffers()]
        pieces = [self._forward(self._views[part], n) for n, part in enumerate(self._parts)]
        if before:  # Batch norm's running statistics are left to the second pass.
            torch._foreach_copy_(list(model.buffers()), before)
        outputs, features = (self._joined(column) for column in zip(*pieces, strict=True))
        return outputs.requires_grad_(), features

    def backward(
        self, gradient: torch.Tensor, without_sync: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Backpropagate the outputs' gradient chunk by chunk. DDP all-reduces after the last."""
        for number, part in enumerate(self._parts):
            with without_sync() if number + 1 < len(self._parts) else nullcontext():
                self._forward(self._views[part], number)[0].backward(gradient[part])

    def _joined(self, pieces: tuple[torch.Tensor, ...]) -> torch.Tensor:
        whole = pieces[0].new_empty(len(self._views), *pieces[0].shape[1:])
        for part, piece in zip(self._parts, pieces, strict=True):
            whole[part] = piece
        return whole
