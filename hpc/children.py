"""Starting and ending child processes so that none outlives its parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hpc.errors import InputError

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def start(
    command: Sequence[str], env: Mapping[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    """Start a child in its own session: Ctrl-C then reaches only us, to make of it a stop."""
    parent = os.getpid()

    def die_with_parent() -> None:
        if _libc:
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    try:
        return subprocess.Popen(
            command, env=env, start_new_session=True, preexec_fn=die_with_parent, **streams
        )
    except OSError as error:
        raise InputError(f"{command[0]} can't be started: {error.strerror}.") from None


def kill(child: subprocess.Popen[bytes]) -> None:
    """End a child and whatever it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel: Slurm's problem.
        child.wait(10)
