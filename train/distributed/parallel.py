"""How the ranks share the work on one model."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch._dynamo  # DDP would import it later, when the garbage collector makes that slower.
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel


class Parallel(Protocol):
    def wrap(self, model: nn.Module) -> nn.Module:
        """Return the module to call. Its backward pass takes the mean of the ranks' gradients."""

    def chunk(self, *, last: bool) -> contextlib.AbstractContextManager[None]:
        """Return the context for one chunk's forward and backward pass."""

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the norm of each whole tensor, however little of it this rank holds."""


class Replicated:
    """Each rank holds the whole model, under DDP."""

    def __init__(self, *, compress_gradients: bool = False) -> None:
        self._compress_gradients = compress_gradients

    def wrap(self, model: nn.Module) -> nn.Module:
        # No step sends the buffers: only scoring reads them. torch 2.13 renamed the option.
        options = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
        no_sync: dict[str, Any] = {sync: False}
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **no_sync)
        if self._compress_gradients:
            self._ddp.register_comm_hook(None, bf16_compress_hook)
        return self._ddp

    def chunk(self, *, last: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if last else self._ddp.no_sync()

    def norms(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors)))
