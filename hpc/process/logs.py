"""How our messages look: plain on a login node, and with the time in a rank's log."""

import contextlib
import logging
import re
import sys
from datetime import timedelta
from pathlib import Path

from hpc import catalog

TIMED_LINE = re.compile(r"\d\d:\d\d:\d\d (.*)")
PROGRESS = re.compile(r"step \d+/\d+ ")
"""Matches a log line that only reports progress."""


class _Formatter(logging.Formatter):
    def __init__(self, timed: bool) -> None:
        super().__init__(datefmt="%H:%M:%S")
        self._timed = timed

    def format(self, record: logging.LogRecord) -> str:
        text = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        time = f"{self.formatTime(record, self.datefmt)} " if self._timed else ""
        return "\n".join(time + line for line in text.splitlines())


def to_stderr(*, timed: bool = False, quiet: bool = False) -> None:
    """`quiet` leaves out all but warnings, for the ranks other than 0."""
    logging.raiseExceptions = False  # A log on a full disk is no reason for a traceback.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(timed))
    for name in (*catalog.PACKAGES, "__main__"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
        logger.propagate = False


def also_to(file: Path) -> None:
    handler = logging.FileHandler(file)
    handler.setFormatter(_Formatter(timed=True))
    for name in catalog.PACKAGES:
        logging.getLogger(name).addHandler(handler)


def say(text: str) -> None:
    """Print to stderr, which may be a file on a full disk."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
