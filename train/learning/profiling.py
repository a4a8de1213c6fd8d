"""Recording a few steps with torch.profiler, under names that Nsight Systems sees too."""

import contextlib
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

log = logging.getLogger(__name__)

SETTLING_STEPS = 10
"""The first steps tune kernels and fill queues."""

_T = TypeVar("_T")
_recording = False


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _recording:
            stack.enter_context(torch.profiler.record_function(name))
            if torch.cuda.is_initialized():
                stack.enter_context(torch.cuda.nvtx.range(name))
        yield


def recorded(batches: Iterator[_T], steps: int, of_steps: int, trace: Path) -> Iterator[_T]:
    """Yield the batches, and record the work on `steps` of them."""
    global _recording
    if steps:
        yield from islice(batches, min(SETTLING_STEPS, max(0, of_steps - steps)))
        with torch.profiler.profile() as profiler:
            _recording = True
            yield from islice(batches, steps)
            _recording = False
        profiler.export_chrome_trace(str(trace))
        log.info(f"Wrote a profile to {trace}. Perfetto opens it.")
    yield from batches
