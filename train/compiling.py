"""Compiling the model with torch.compile: whether to, with which settings, and into which cache."""

import logging
import os
from typing import Any

import torch
from torch import nn

from hpc import cache, heartbeat
from hpc.errors import Problem
from train.config import TrainConfig
from train.world import World

log = logging.getLogger(__name__)


def compiled(module: nn.Module, config: TrainConfig, world: World) -> Any:
    """Return the module to call, and say in the log which it is. Its first call compiles it."""
    if not config.compiles_on(world.device.type):
        why = "auto, which is off on a CPU" if config.compile == "auto" else "false"
        log.info(f"The model is not compiled: train.compile is {why}.")
        return module
    heartbeat.beat(heartbeat.COMPILING)
    _configure(config, world)
    faults = zip(world.cards, world.from_all(_compiler_fault(world.device)), strict=True)
    if fault := next((f"on {card.host}: {fault}" for card, fault in faults if fault), None):
        if config.compile != "auto":
            raise Problem(
                f"train.compile is true, but the compiler fails {fault}\n"
                "It needs gcc, g++ and Python.h, as in our image. Or pass train.compile=false."
            )
        log.warning(f"the model is not compiled, which is slower. The compiler fails {fault}")
        return module
    log.info(f"Compiling the model. That takes minutes, unless {cache.folder()} has it already.")
    # Each shape gets its own fast kernels. A run has at most two, since chunks differ by one image.
    return torch.compile(module, dynamic=False)


def _configure(config: TrainConfig, world: World) -> None:
    import torch._functorch.config as autograd
    import torch._inductor.config as inductor
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own cache is in /tmp, which a requeue loses. It takes file locks, which fail across
    # nodes, so each rank has a folder. Importing torch._dynamo sets the variable to the default.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        own = cache.folder() / "compiled" / f"rank-{world.rank}"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own)
    # Without this, our batch norm would make every start trace the backward pass again.
    autograd.autograd_cache_allow_custom_autograd_functions = True
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        inductor.compile_threads = world.threads  # Each rank would take all of the node's CPUs.
    # Dropout then draws the same numbers as without the compiler, and in both passes of a chunk.
    inductor.fallback_random = True
    inductor.deterministic = config.deterministic
    # A model that trains without the compiler must still train by default. torch logs a warning.
    torch._dynamo.config.suppress_errors = config.compile == "auto"


def _compiler_fault(device: torch.device) -> str | None:
    """Build and run one small kernel. Return the cause if that fails."""
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # The compilers, the linker and the driver each raise their own.
        return str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return None
