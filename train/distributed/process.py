"""Ending a rank's process without a hang."""

import contextlib
import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from hpc.errors import FAILED, Problem, error_text
from hpc.process import logs
from hpc.state import diagnosis
from hpc.storage import patience
from hpc.storage.runfolder import Attempt
from hpc.tasks import launch


def exit_quickly(exit_status: int) -> int:
    """Under a supervisor, exit at once. Unloading torch takes seconds of a short grace period."""
    if supervised_attempt():
        sys.stdout.flush()
        os._exit(exit_status)
    return exit_status


def supervised_attempt() -> Attempt | None:
    path = os.environ.get(launch.ATTEMPT_VARIABLE)
    return Attempt(Path(path)) if path else None


@contextlib.contextmanager
def exit_on_failure(
    note: Callable[[str, int], None] = lambda output, status: None,
) -> Iterator[None]:
    """Print any exception and exit at once. A normal exit would wait for pending collectives."""
    try:
        yield
    except Exception as error:
        output, status = traceback.format_exc(), FAILED
        if isinstance(error, OSError) and _is_of_the_storage(error):
            trouble = f"{error.filename or 'a write'}: {error.strerror}"
            output = error_text(f"the storage failed: {trouble}.\n{patience.advice(trouble)}")
        elif isinstance(error, Problem):
            output, status = error_text(error), error.exit_status
        elif diagnosis.kind_of(cause := diagnosis.diagnose(output, status).text) != "repeats":
            output = error_text(
                cause
            )  # It is a fault of a machine or the network, and not of code.
        try:
            sys.stdout.flush()
            logs.say(output)
            note(output, status)
        finally:
            os._exit(status)


def _is_of_the_storage(error: OSError) -> bool:
    """A file that a user's own code misses is a mistake, and its traceback helps to find it."""
    attempt = supervised_attempt()
    is_the_runs = attempt and Path(str(error.filename)).is_relative_to(attempt.run)
    faults = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.ENOTCONN)
    return bool(is_the_runs) or error.errno in faults
