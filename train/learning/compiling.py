"""Compiling the model with torch.compile: whether to, with which settings, and into which cache."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hpc.errors import Problem
from hpc.process import heartbeat
from hpc.storage import cache
from train.distributed.world import World
from train.encoders.blocks import blocks_in
from train.methods import Method
from train.settings.config import TrainConfig

log = logging.getLogger(__name__)


class Compiler:
    """Decides for all ranks alike whether the model is compiled, and says so in the log.

    A compiled rank and an eager one would order their collectives differently, and could deadlock.
    """

    def __init__(self, config: TrainConfig, world: World) -> None:
        self._config, self._world = config, world
        self._faults: list[str] = []
        self.is_on = config.compiles_on(world.device.type)
        if not self.is_on:
            why = "auto, which is off on a CPU" if config.compile == "auto" else "false"
            log.info(f"The model is not compiled: train.compile is {why}.")
            return
        heartbeat.beat(heartbeat.COMPILING)
        _configure(config, world)
        logging.getLogger("torch._dynamo.convert_frame").addFilter(self._note_fault)
        # One small kernel shows within seconds whether the compiler works at all.
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=world.device))
        self.check("The compiler needs gcc, g++ and Python.h, as in our image.")

    def compiled(self, model: Method) -> nn.Module:
        """Return the module to call. Its first call compiles it."""
        if not self.is_on:
            return model
        by_blocks = goes_by_blocks(model, self._config)
        how = "block by block" if by_blocks else "as one graph"
        log.info(
            f"Compiling the model {how}. That takes a while, unless it is in {cache.folder()}."
        )
        if by_blocks:
            _compile_blocks(model)
            return model
        # Each shape gets its own kernels. There are two at most, since chunks differ by an image.
        module = torch.compile(model, dynamic=False)
        assert isinstance(module, nn.Module)
        return module

    def check(self, advice: str = "TORCH_LOGS=dynamo shows more.") -> None:
        """If compiling has failed on any rank, turn it off, or fail if the user asked for it."""
        if not self.is_on:
            return
        found = zip(self._world.cards, self._world.from_all(self._faults), strict=True)
        failures = [f"compiling failed on {card.host}: {own[0]}" for card, own in found if own]
        if not failures:
            return
        if self._config.compile != "auto":
            raise Problem(f"{failures[0]}\n{advice} Or pass train.compile=false.")
        log.warning(f"the model is not compiled, which is slower, because {failures[0]}\n{advice}")
        torch.compiler.set_stance("force_eager")
        self.is_on = False

    def _note_fault(self, record: logging.LogRecord) -> bool:
        """Keep the cause of an error that torch has suppressed, in place of its long report."""
        if record.levelno < logging.WARNING or not record.exc_info:
            return True
        self._faults.append(" ".join(str(record.exc_info[1]).partition("\n\n")[0].split())[:300])
        return "TORCH_LOGS" in os.environ


def goes_by_blocks(model: Method, config: TrainConfig) -> bool:
    """Whether each block is compiled alone.

    A transformer's blocks are all alike, so one is compiled for all. A ConvNet's differ, and its
    stem and the joints between its blocks gain from fusing, so it is one graph where it can be.
    """
    if config.recompute is True or config.shard in ("node", "all"):
        return True
    blocks = blocks_in(model)
    return any(not any(isinstance(x, nn.Conv2d) for x in block.modules()) for block in blocks)


def _compile_blocks(model: Method) -> None:
    """Compile inside each block's `__call__`, so that hooks stay outside the graphs."""
    # All blocks are variants of one function, and torch would stop compiling after a few.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    # DDP sends gradients between blocks anyway, and has no need to cut their graphs.
    torch._dynamo.config.optimize_ddp = False
    compiled = torch.compile(_call, dynamic=False)

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Scoring has shapes of its own, and stays uncompiled."""
        return (compiled if model.training else _call)(function, *args, **kwargs)

    for block in blocks_in(model):
        # A bound method of one of torch's own classes would be compiled again for each block.
        block.forward = partial(
            run, vars(block).get("forward", partial(type(block).forward, block))
        )
    for name in model.fused:
        setattr(model, name, partial(run, getattr(model, name)))


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _configure(config: TrainConfig, world: World) -> None:
    import torch._functorch.config as autograd
    import torch._inductor.config as inductor
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own cache is in /tmp, which a requeue loses. It takes file locks, which fail across
    # nodes, so each rank has a folder. Importing torch._dynamo sets the variable to the default.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        own = cache.folder() / "compiled" / f"rank-{world.rank}"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own)
    # Triton would build its driver in the home folder, which may be full or read-only.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}/triton")
    # Without this, our batch norm would make every start trace the backward pass again.
    autograd.autograd_cache_allow_custom_autograd_functions = True
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        inductor.compile_threads = world.threads  # Each rank would take all of the node's CPUs.
    # Dropout then draws the same numbers as without the compiler, and in both passes of a chunk.
    inductor.fallback_random = True
    inductor.deterministic = config.deterministic
    # A rank whose compiler fails must finish its pass, because the others wait in its collectives.
    # torch can only carry on like that if it compiles the backward pass along with the forward one.
    torch._dynamo.config.suppress_errors = True
    autograd.force_non_lazy_backward_lowering = True
