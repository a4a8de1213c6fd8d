"""Waiting for something that another process does, with a limit."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], limit_s: float, every_s: float = 0.05) -> bool:
    """Return whether the condition came true in time."""
    deadline = time.monotonic() + limit_s
    while not (met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(every_s)
    return met
