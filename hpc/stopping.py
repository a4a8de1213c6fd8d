"""Requests to save and stop. A signal only sets a flag, so it is safe whenever it comes."""

import os
import signal
from pathlib import Path

STOP_VARIABLE = "SIMCLR_HPC_STOP"
"""Names a file that the supervisor creates to ask for a stop. A signal could come before the
program has its handler, and would have to find its way into the container."""

TIME_LIMIT = "the time limit was near"
REASONS = {
    signal.SIGUSR2: TIME_LIMIT,
    signal.SIGTERM: "it was sent SIGTERM",
    signal.SIGINT: "it was interrupted",
    signal.SIGHUP: "its terminal closed",
}

_received: list[signal.Signals] = []


def listen() -> None:
    for number in REASONS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, _: _received.append(signal.Signals(number)))


def received() -> list[signal.Signals]:
    return list(_received)


def reason() -> str | None:
    """Return why this process should stop, or None if it should go on."""
    if _received:
        return REASONS[_received[0]]
    file = os.environ.get(STOP_VARIABLE)
    return "the supervisor asked" if file and Path(file).exists() else None
