"""Worker processes that fill arrays, row by row.

They are processes because threads would share the GIL with the thread that launches GPU kernels.
Each is a fresh interpreter: `multiprocessing` would either fork a process that has threads and a
CUDA context, or import the user's main module and torch again. A worker ends when its socket
closes, however its parent dies.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import Problem
from hpc.process import stopping

Column = Sequence[Any] | NDArray[Any]

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_this_thread = threading.local()


def fill(
    out: NDArray[Any], function: Callable[..., None], columns: Sequence[Column], workers: int
) -> list[Future[None]]:
    """Begin to call `function(*row_of_columns, out=row_of_out)` for each row, in the workers."""
    count = -(-len(out) // workers)
    parts = (slice(first, first + count) for first in range(0, len(out), count))
    return [
        _pool(workers).submit(_ask, out[part], function, [column[part] for column in columns])
        for part in parts
    ]


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    """Each thread talks to one worker. Training and scoring share them, so they start only once."""
    return ThreadPoolExecutor(workers, "worker")


def _ask(out: NDArray[Any], function: Callable[..., None], columns: Sequence[Column]) -> None:
    worker = getattr(_this_thread, "worker", None) or _Worker()
    _this_thread.worker = None  # One that breaks off in mid-answer must not be asked again.
    error = worker.fill(out, function, columns)
    _this_thread.worker = worker
    if error:
        raise error


class _Worker:
    def __init__(self) -> None:
        # Slurm may signal every process of a task, and the trainer still needs views to end its
        # step. The worker inherits this thread's mask, so it is safe from its first instant.
        signal.pthread_sigmask(signal.SIG_BLOCK, stopping.REASONS)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        self._messages = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # libjpeg warns of harmless flaws, and names no file.
            )

    def fill(
        self, out: NDArray[Any], function: Callable[..., None], columns: Sequence[Column]
    ) -> Exception | None:
        """Return the error that the function raised, if any."""
        try:
            self._messages.send((out.shape, out.dtype, function, columns))
            error: Exception | None = self._messages.recv()
            rest = out.data.cast("B")
            while rest and not error:  # The kernel copies straight into `out`, without the GIL.
                if not (received := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[received:]
        except (EOFError, ConnectionError):
            status = self._process.wait()
            how = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise Problem(
                f"a worker process that renders views ended with {how}.\n"
                "If memory ran out, lower data.threads or raise cluster.mem_gb or "
                "cluster.cpus_per_task."
            ) from None
        return error


def _serve() -> None:
    parent = socket.socket(fileno=sys.stdin.fileno())
    parent.setblocking(True)
    messages = Connection(os.dup(parent.fileno()))
    while True:
        try:
            shape, dtype, function, columns = messages.recv()
            out = np.empty(shape, dtype)
            for row, *arguments in zip(out, *columns, strict=True):
                function(*arguments, out=row)
        except Exception as error:
            messages.send(error)  # If the parent is gone this fails, and so ends the worker.
        else:
            messages.send(None)
            parent.sendall(out.data)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _serve()
