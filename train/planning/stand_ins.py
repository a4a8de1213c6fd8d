"""What lets one process on a CPU take the step of one GPU among many, with fake tensors."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import FakeProcessGroup
from torch._subclasses.fake_tensor import FakeTensorMode

from train.distributed.device import Bound
from train.distributed.parallel import Parallel
from train.distributed.world import World
from train.encoders import weightless

_IN_FP32 = ("layer_norm", "group_norm", "softmax.int", "log_softmax.int")
"""Autocast runs these in fp32 on a GPU, and in 16 bits on a CPU."""


class FakeWeights(Parallel):
    """Holds a model as fake CPU tensors."""

    part = 0  # Autocast then keeps no copies of the weights, so one trace serves every layout.

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode

    def placed(
        self, build: Callable[[], nn.Module], start: object, device: torch.device,
        layout: torch.memory_format,
    ) -> Any:  # fmt: skip
        @cache  # Tied weights stay tied.
        def faked(x: Tensor) -> Any:
            with self._mode:
                blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
                return (
                    nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank
                )

        with weightless.parameters():
            model = build().to(memory_format=layout)
        for module in model.modules():
            for own in (module._parameters, module._buffers):
                own.update({name: faked(x) for name, x in own.items() if x is not None})
        return model


@contextlib.contextmanager
def first_rank_of(ranks: int) -> Iterator[World]:
    """Within this, collectives send nothing. A job's own process group comes back afterwards."""
    fake: Any = FakeProcessGroup._create_internal(0, ranks)
    real, dist.group.WORLD = dist.group.WORLD, fake
    try:
        yield World(
            rank=0, size=ranks, bound=Bound(device=torch.device("cpu")), threads=1, cards=[],
            control=fake, timeout=timedelta(), transports=[], warnings=[],
        )  # fmt: skip
    finally:
        dist.group.WORLD = real


@contextlib.contextmanager
def autocast_of_a_gpu() -> Iterator[None]:
    """A TorchFunctionMode would not do, because it misses the blocks that are recomputed."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _IN_FP32:
            operator = getattr(torch.ops.aten, name.partition(".")[0])
            library.impl(name, partial(_in_fp32, operator), "AutocastCPU")
        yield


def _in_fp32(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(x.float(), *args, **kwargs)
