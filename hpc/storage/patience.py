"""Waiting for storage that is full, read-only or away. Every retry of a read or a write is here."""

import errno
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from hpc.errors import Problem
from hpc.process import heartbeat, logs, stopping

log = logging.getLogger(__name__)

FIRST_PAUSES_S = (0.1, 0.2, 0.4, 0.8, *[1.0] * 8)
"""Every process tries for this long. One that holds a job's nodes goes on up to its limit."""

LATER_PAUSE_S = 2.0
WARN_AFTER_S, WARN_EVERY_S = 5.0, 300.0

_T = TypeVar("_T")

_limit_s = 0.0
_warned_at = float("-inf")


class StorageFailed(Problem):
    """The storage did not come back in time. A restart may find it well again."""


def set_limit(limit_s: float) -> None:
    global _limit_s
    _limit_s = limit_s


def limit_s() -> float:
    return _limit_s


def patiently(
    action: Callable[[], _T], what: object, *, limit_s: float | None = None, urgent: bool = False,
    is_lasting: Callable[[OSError], bool] = lambda error: False,
    pauses_s: Sequence[float] | None = None,
) -> _T:  # fmt: skip
    """Repeat an action for as long as it raises OSError. `what` names the file in messages.

    A request to stop ends the wait, unless the action is `urgent`, as the save for that stop is.
    """
    first = FIRST_PAUSES_S if pauses_s is None else pauses_s
    limit_s, began = _limit_s if limit_s is None else limit_s, time.monotonic()
    for tries in itertools.count():
        try:
            return action()
        except OSError as error:
            if is_lasting(error):
                raise
            trouble = f"{what}: {error.strerror or error}"
            if error.errno == errno.EFBIG:  # No wait lifts a limit on a file's size.
                raise Problem(f"{trouble}.\nSee `ulimit -f`.") from None
        waited_s = time.monotonic() - began
        must_end = stopping.is_overdue() if urgent else stopping.reason()
        if must_end or (tries >= len(first) and waited_s >= limit_s):
            break
        if waited_s >= WARN_AFTER_S and limit_s > waited_s:
            _warn(f"{trouble}. Waiting for the storage, for up to {logs.duration(limit_s)}.")
        heartbeat.beat("waiting for the storage", alone=True)
        time.sleep(first[tries] if tries < len(first) else LATER_PAUSE_S)
    raise StorageFailed(f"the storage failed: {trouble}.\n{advice(trouble)}")


def advice(trouble: str) -> str:
    if "No space left" in trouble or "quota" in trouble:
        return "Free some space."
    if "Read-only" in trouble or "Permission denied" in trouble:
        return "Check that it is mounted for writing, and its permissions."
    return "Check that it is still there, mounted on this node, and bound into the container."


def _warn(text: str) -> None:
    global _warned_at
    if time.monotonic() - _warned_at >= WARN_EVERY_S:  # A hundred threads may be waiting.
        _warned_at = time.monotonic()
        log.warning(text)
