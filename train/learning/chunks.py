"""Gradient caching computes a whole batch's loss, but keeps only one chunk's activations at a time.

Of K chunks, number k holds every K-th image of the global batch, from the k-th. So it holds the
same images on any number of ranks, and every rank has a part of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from train.distributed.parallel import Parallel

Forward = Callable[[Any, range, int], Any]
"""A function that takes a chunk of the inputs, their positions in the global batch and the
chunk's number, and returns its outputs. Inputs and outputs are tensors with a row for each image,
or containers of those. The same arguments must give the same result."""


class Chunked:
    def __init__(self, forward: Forward, views: Any, chunks: int, places: range) -> None:
        """`places` has the positions of this rank's images in the global batch."""
        self._forward, self._inputs, self._places = forward, views, places
        self._parts = [
            slice((chunk - places.start) % chunks, None, chunks) for chunk in range(chunks)
        ]

    @torch.no_grad()
    def outputs(self, model: nn.Module) -> Any:
        """Return the whole batch's outputs, as leaves for the loss."""
        before = [buffer.clone() for buffer in model.buffers()]
        pieces = [self._run(number) for number in range(len(self._parts))]
        if before:  # Batch norm's running statistics are left to the second pass.
            torch._foreach_copy_(list(model.buffers()), before)
        return tree_map(self._joined, *pieces)

    def backward(self, gradient: Any, parallel: Parallel) -> None:
        """Backpropagate the outputs' gradients chunk by chunk."""
        for number, part in enumerate(self._parts):
            with parallel.chunk(last=number + 1 == len(self._parts)):
                pairs = zip(tree_leaves(self._run(number)), tree_leaves(gradient), strict=False)
                wanted = ((x, d_x[part]) for x, d_x in pairs if x.requires_grad and d_x is not None)
                parallel.backward(wanted)

    def _run(self, number: int) -> Any:
        part = self._parts[number]
        return self._forward(tree_map(lambda x: x[part], self._inputs), self._places[part], number)

    def _joined(self, *pieces: torch.Tensor) -> torch.Tensor:
        whole = pieces[0].new_empty(sum(map(len, pieces)), *pieces[0].shape[1:])
        for part, piece in zip(self._parts, pieces, strict=True):
            whole[part] = piece
        return whole.requires_grad_(whole.is_floating_point())
