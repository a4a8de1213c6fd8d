"""How the ranks share the work on one model. `sharded.py` has the other way beside DDP."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch._dynamo  # DDP would import it later, when the garbage collector makes that slower.
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

_T = TypeVar("_T")

WithGradients = Iterable[tuple[Tensor, Tensor | None]]
"""Outputs, each with its gradient. A loss needs none."""


@dataclass(frozen=True)
class Piece:
    """The rows of a tensor that this rank saves."""

    rows: Tensor


class Parallel:
    """By itself, this holds a whole model and talks to no other rank, which is enough to score."""

    part: int | None = None
    """The number of this rank's part of a checkpoint, if no rank holds the whole model."""

    @property
    def is_sharded(self) -> bool:
        return self.part is not None

    def placed(
        self, build: Callable[[], nn.Module], start: Callable[[Any], None], device: torch.device,
        layout: torch.memory_format,
    ) -> Any:  # fmt: skip
        """Build a model on the host, let `start` change it, and return it on the device."""
        start(model := build())
        return model.to(device).to(memory_format=layout)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call any part of the model. If it is sharded, all ranks must do so equally often."""
        return function(*arguments)

    def wrap(self, model: nn.Module) -> Callable[..., Any]:
        """Return what to call in a step. Its backward pass takes the ranks' mean gradient."""
        return model

    def chunk(self, *, last: bool) -> AbstractContextManager[Any]:
        """Return the context for one chunk's forward and backward pass."""
        return contextlib.nullcontext()

    def backward(self, outputs: WithGradients) -> None:
        """Backpropagate through the last call of the wrapped model."""
        tensors, gradients = zip(*outputs, strict=True)
        torch.autograd.backward(tensors, gradients)

    def collect_gradients(self) -> None:
        """After a step's last backward pass, give each `held` tensor its gradient."""

    def held(self, name: str, parameter: nn.Parameter) -> nn.Parameter:
        """Return what this rank holds of a parameter, as a plain tensor for the optimiser."""
        return parameter

    def norms(self, held: Sequence[Tensor]) -> Tensor:
        """Return the norm of each whole tensor, however little of it this rank holds."""
        return torch.stack(torch._foreach_norm(list(held)))

    def scaler(self, device: torch.device, *, enabled: bool) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(device.type, enabled=enabled)

    def editing(self) -> AbstractContextManager[Any]:
        """Return the context in which a method changes its own weights."""
        return contextlib.nullcontext()

    def loading(self) -> AbstractContextManager[Any]:
        """Return the context in which `load_state_dict` takes whole tensors."""
        return contextlib.nullcontext()

    def rows_of(self, whole: Tensor) -> Tensor:
        """Return what this rank would hold of a parameter with these values."""
        return whole

    def to_save(self, held: Tensor) -> Tensor | Piece:
        """Return what this rank saves of a parameter, or of the optimiser's state for one."""
        return held


class Replicated(Parallel):
    """Each rank holds the whole model, under DDP."""

    def __init__(self, *, compress_gradients: bool = False) -> None:
        self._compress_gradients = compress_gradients

    def wrap(self, model: nn.Module) -> nn.Module:
        # No step sends the buffers: only scoring reads them. torch 2.13 renamed the option.
        options = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
        no_sync: dict[str, Any] = {sync: False}
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **no_sync)
        self._trained = [each for each in model.parameters() if each.requires_grad]
        if self._compress_gradients:
            self._ddp.register_comm_hook(None, bf16_compress_hook)
        return self._ddp

    def chunk(self, *, last: bool) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self._ddp.no_sync()

    def backward(self, outputs: WithGradients) -> None:
        """DDP waits for every parameter. Its own search for unused ones would wait for the GPU,
        and would miss those that only the loss uses."""
        super().backward([*outputs, (_Reach.apply(*self._trained), None)])


class _Reach(torch.autograd.Function):
    """Puts parameters in the graph, and adds nothing to their gradients."""

    @staticmethod
    def forward(context: Any, *parameters: nn.Parameter) -> Tensor:
        return parameters[0].new_empty(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
