"""`hpc cancel`: save and stop for good."""

import argparse
import contextlib
import logging
import os
import signal
import socket
import time
from pathlib import Path

from hpc.errors import DONE, Problem
from hpc.scheduler import slurm
from hpc.state import attempts, live_status, ownership
from hpc.state.attempts import Ending
from hpc.storage.runfolder import RunFolder

log = logging.getLogger(__name__)

KILL_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a sweep's")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="S", help="seconds to wait for the save (120)"
    )


def main(args: argparse.Namespace) -> int:
    sweep = RunFolder.inside(args.run) if not (args.run / "status.json").exists() else []
    # Cancel the pending runs first, or they would start as the running ones end.
    sweep.sort(key=lambda folder: folder.status().state != "pending")
    for folder in sweep or [RunFolder.existing(args.run)]:
        _cancel(folder, args.timeout)
    return DONE


def _cancel(folder: RunFolder, timeout_s: float) -> None:
    status, alive = live_status.read(folder)
    if not alive or status.state == "completed":
        print(f"{folder.path} is {status.state}, so there is nothing to cancel.")
        return

    # The ranks watch for this file, so it reaches them on any host, and no restart follows it.
    is_heard = not ownership.former_place(folder, ownership.current(folder))
    try:
        folder.cancel_request.touch()
    except OSError as error:
        log.warning(f"the run can't be asked to save: {folder.path}: {error.strerror}.")
        is_heard = False
    if status.state == "running" and is_heard:
        print("Asked the run to save and stop.", flush=True)
        if not _ends_within(folder, timeout_s):
            log.warning(f"it has not stopped in {timeout_s:g} s. Ending it without a save.")
    owner = ownership.current(folder)
    # If the run has not started, its launcher may be busy with another run of the sweep. That
    # launcher is left alone, and will skip this run.
    if owner and ownership.is_alive(folder, owner) and (owner.job_id or status.state == "running"):
        _end(owner)
        if not _ends_within(folder, KILL_S):
            raise Problem(f"{owner} has not ended yet. It will not restart.")

    with contextlib.suppress(OSError):  # Slurm knows of it, and `status` asks there.
        attempts.close_attempt(folder, Ending(cancel_reason=attempts.CANCELLED))
    is_complete = folder.status().state == "completed"
    saved = folder.saved_steps()
    print(
        ("Completed" if is_complete else "Cancelled")
        + (f", saved at step {saved[-1]}." if saved else ".")
    )


def _end(owner: ownership.Owner) -> None:
    if owner.job_id:
        target = owner.job_id if owner.batch else f"{owner.job_id}.{owner.step}"
        slurm.call_with_retries("scancel", *slurm.on_cluster(owner.cluster), target)
    elif owner.pid and owner.host == socket.gethostname():
        with contextlib.suppress(ProcessLookupError):
            os.kill(owner.pid, signal.SIGKILL)


def _ends_within(folder: RunFolder, limit_s: float) -> bool:
    deadline = time.monotonic() + limit_s
    if all(time.monotonic() < deadline for _ in live_status.watch(folder)):
        return True
    return not live_status.read(folder)[1]
