"""Showing how far a long command has come: a bar on a terminal, and a line now and then off one."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

log = logging.getLogger(__name__)

LINE_EVERY_S = 30
_T = TypeVar("_T")


def shown(items: Iterable[_T], total: int, title: str) -> Iterator[_T]:
    if sys.stderr.isatty():
        yield from track(items, title, total, console=Console(stderr=True), transient=True)
        return
    said_at = time.monotonic()
    for done, item in enumerate(items, 1):
        if time.monotonic() - said_at > LINE_EVERY_S:
            said_at = time.monotonic()
            log.info(f"{title}: {done / total:.0%}")
        yield item
