"""Letting one of many processes make a file while the rest wait, with no locks or shared clock.

The file must be written atomically. If a slow writer is taken for dead, there are briefly two.
"""

import contextlib
import glob
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from hpc.process import heartbeat
from hpc.storage import files

RENEW_S = 1.0
ABANDONED_S = 60.0
"""If a claim file has not changed for this long, its writer counts as dead."""

_T = TypeVar("_T")


def find_or_make(path: Path, find: Callable[[], _T | None], make: Callable[[], _T]) -> _T:
    """Return what `find` finds. If it finds nothing, one caller runs `make` and the rest wait."""
    claim = path.with_name(f".{path.name}.claim")
    while (found := find()) is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            _wait_for_release(claim)
            files.refresh(path.parent)
            continue
        with _holding(claim, descriptor):
            if (found := find()) is not None:
                return found
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*{files.PARTIAL}"):
                leftover.unlink(missing_ok=True)
            return make()
    return found


@contextlib.contextmanager
def _holding(claim: Path, descriptor: int) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.is_set():
            line = f"{socket.gethostname()} {os.getpid()} {heartbeat.ticks()} {time.monotonic()}"
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, line.ljust(400).encode(), 0)
                os.fsync(descriptor)
            done.wait(RENEW_S)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        os.close(descriptor)
        claim.unlink(missing_ok=True)


def _wait_for_release(claim: Path) -> None:
    seen: list[str] = []
    changed_at = time.monotonic()
    while True:
        try:
            words = claim.read_text().split()
        except OSError:
            return
        if words[:3] != seen[:3]:  # The writer is making progress, so this wait is not a stall.
            heartbeat.beat(f"{heartbeat.STARTING}: waiting for {claim.name}", alone=True)
        if words != seen:
            seen, changed_at = words, time.monotonic()
        died_here = words[:1] == [socket.gethostname()] and not psutil.pid_exists(int(words[1]))
        if died_here or time.monotonic() - changed_at > ABANDONED_S:
            claim.unlink(missing_ok=True)
            return
        time.sleep(0.2)
