"""Running a child process so that nothing of it outlives its parent."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpc.errors import InputError

_GUARD = """trap '' HUP INT TERM USR2; read -r _
kill -s KILL -- "-$1"; [ -s "$2" ] && kill -s KILL -- "-$(/bin/cat "$2")"
"""
"""This shell script waits on a pipe from the parent. The pipe closes however the parent dies, and
the script then kills the child's process group, and that of the process in the pid file."""


@contextlib.contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str], pid_file: Path | None = None, **streams: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a child in its own session, and kill it at the end of the block.

    Ctrl-C then reaches only the parent, which can turn it into a request to save and stop.
    """
    try:
        child = subprocess.Popen(command, env=env, start_new_session=True, **streams)
    except OSError as error:
        raise InputError(f"{command[0]} can't be started: {error.strerror}.") from None
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "guard", str(child.pid), pid_file or ""],
        env={},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as guard:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            assert guard.stdin
            guard.stdin.close()
            guard.wait()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It is stuck in the kernel.
                child.wait(10)
