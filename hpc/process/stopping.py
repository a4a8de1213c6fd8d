"""Requests to save and stop. A signal only sets a flag, so it is safe whenever it comes."""

import os
import signal
import time
from pathlib import Path

STOP_VARIABLE = "SIMCLR_HPC_STOP"
"""Names a file that the supervisor creates to ask for a stop. A signal could come before the
program has its handler, and would have to find its way into the container."""

TIME_LIMIT = "the time limit was near"
REASONS = {
    signal.SIGURG: TIME_LIMIT,
    signal.SIGUSR2: TIME_LIMIT,
    signal.SIGTERM: "it was sent SIGTERM",
    signal.SIGINT: "it was interrupted",
    signal.SIGHUP: "its terminal closed",
}

LAST_CALL_S, LAST_CHANCE_S = 30, 5
SHORTEST_GRACE_S = 5

_received: list[tuple[signal.Signals, float]] = []


def listen() -> None:
    def note(number: int, _: object) -> None:
        _received.append((signal.Signals(number), time.monotonic()))

    for number in REASONS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, note)


def received() -> list[signal.Signals]:
    return [number for number, _ in _received]


def reason() -> str | None:
    """Return why this process should stop, or None if it should go on."""
    if _received:
        return REASONS[received()[0]]
    file = os.environ.get(STOP_VARIABLE)
    return "the supervisor asked" if file and Path(file).exists() else None


def is_overdue() -> bool:
    """Return whether to give up on saving, so that the batch script can still requeue the job.

    Slurm's SIGKILL is next after a SIGTERM that comes long after the first request, which ends the
    warning time, or well after another SIGTERM, which ends a grace period.
    """
    terms = [at for number, at in _received if number == signal.SIGTERM]
    return any(
        (at - _received[0][1] >= LAST_CALL_S or at - terms[0] >= SHORTEST_GRACE_S)
        and time.monotonic() - at >= LAST_CHANCE_S
        for at in terms
    )
