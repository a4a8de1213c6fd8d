"""What the benchmarks measure with. Each measure runs in a process of its own."""

import json
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tests import forked

_MARK = "RESULT "


def apart(function: Callable[..., Any], *arguments: Any, ranks: int = 1, **env: str) -> Any:
    """Call a function in fresh ranks, and return the result of the first to end."""
    output = forked.call(_print_result, function, arguments, ranks=ranks, env=env)
    return json.loads(re.findall(f"{_MARK}(.*)", output)[0])


def _print_result(function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    print(f"{_MARK}{json.dumps(function(*arguments))}\n", end="", flush=True)


def per_second(work: Iterator[object], count: int, warm_up: int = 8) -> float:
    """The warm-up is longer than any loader's queue, so nothing timed was made beforehand."""
    for steps in (warm_up, count):
        began = time.monotonic()
        for _ in range(steps):
            next(work)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return count / (time.monotonic() - began)


def steady_rate(work: Iterator[object], turn: int, warm_up: int, seconds: float = 8) -> float:
    """Time whole turns of `turn` steps, since a DataLoader's workers deliver together.

    Rank 0 decides when to stop, so that all ranks take the same steps.
    """
    per_second(work, warm_up, warm_up=0)
    began, steps, go_on = time.monotonic(), 0, [True]
    while go_on[0]:
        per_second(work, 4 * turn, warm_up=0)
        steps += 4 * turn
        go_on = [time.monotonic() - began < seconds]
        if dist.is_initialized() and dist.get_world_size() > 1:
            dist.broadcast_object_list(go_on)
    return steps / (time.monotonic() - began)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def peak_growth_mb(work: Callable[[], object]) -> float:
    """Return how far the process's own memory rises, leaving out mapped files. Linux only."""

    def own_kb() -> int:
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(own_kb())

    seen, done = [own_kb()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return (max(seen) - seen[0]) * 1024 / 1e6


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
