"""The trainer's side of the watchdog: it sends heartbeats, and dumps its stack on request.

The supervisor names a file on the node's own disk, and watches it. If there is no supervisor, these
functions do nothing.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

VARIABLE = "SIMCLR_HPC_HEARTBEAT"
STARTING = "starting"
"""A phase with this prefix is limited by watchdog.startup_s, and any other by watchdog.stall_s."""

COMPILING = f"{STARTING}: compiling the model"
"""This phase is limited by watchdog.compile_s."""

DEBUGGING = "waiting in the debugger"
STACK_FILE, COLLECTIVES_FILE = "stack", "collectives.json"
_RECORD_BYTES = 128

_descriptor: int | None = None
_count = _ticks = 0


@dataclass(frozen=True)
class Beat:
    pid: int
    count: int
    phase: str


def is_watched() -> bool:
    return _descriptor is not None


def ticks() -> int:
    """Return how many heartbeats this process has made, whether or not it is watched."""
    return _ticks


def beat(phase: str, *, alone: bool = False) -> None:
    """Record that this rank has made progress, and what it does next. It costs one small write.

    Heartbeats are counted, to tell which rank is ahead. Pass `alone` for one that the other ranks
    don't make, so that it is not counted.
    """
    global _count, _ticks
    _ticks += 1
    if _descriptor is not None:
        _count += not alone
        record = f"{os.getpid()} {_count} {phase}".encode()
        os.pwrite(_descriptor, record.ljust(_RECORD_BYTES)[:_RECORD_BYTES], 0)


def read(file: Path) -> Beat | None:
    """Return the trainer's last beat. A user's own program only touches the file."""
    try:
        pid, count, phase = file.read_text().split(maxsplit=2)
        return Beat(int(pid), int(count), phase.strip())
    except (OSError, ValueError):
        return None


def start(collectives: Callable[[], Any]) -> None:
    """Start sending heartbeats. On SIGUSR1, write the stack and `collectives()` to files."""
    global _descriptor
    if VARIABLE not in os.environ:
        return
    file = Path(os.environ[VARIABLE])
    stack = os.open(file.with_name(STACK_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    # faulthandler needs no GIL, so it answers even from C code that holds it.
    faulthandler.register(signal.SIGUSR1, stack)

    def answer() -> None:
        answered = 0
        while True:
            time.sleep(0.25)
            if (size := os.fstat(stack).st_size) != answered:
                answered = size
                file.with_name("partial").write_text(json.dumps(collectives()))
                file.with_name("partial").replace(file.with_name(COLLECTIVES_FILE))

    threading.Thread(target=answer, daemon=True).start()
    sys.addaudithook(_notice_breakpoint)
    _descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)
    beat(STARTING)


def _notice_breakpoint(event: str, _: object) -> None:
    if event == "pdb.Pdb":
        log.warning(DEBUGGING)
    # Repeat it at each prompt, because stepping in the debugger may have changed the phase.
    if event in ("pdb.Pdb", "builtins.input"):
        beat(DEBUGGING, alone=True)
