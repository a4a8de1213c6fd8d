"""`hpc guard`: a deadline for srun. A batch script starts it in the background, before srun.

srun waits for word of each task's end. If a link is cut or a supervisor is frozen, that word never
comes, and the job would hold its nodes until its time limit.
"""

import argparse
import contextlib
import logging
import os
import time
from collections.abc import Hashable

import psutil

from hpc.errors import DONE, Problem
from hpc.process import logs
from hpc.settings.config import Recipe
from hpc.storage.runfolder import RunFolder
from hpc.tasks import launch, watchdog

log = logging.getLogger(__name__)

LOOK_S, START_S = 2.0, 60.0
AFTER_THE_END_S = 30.0
"""How long srun gets once the attempt has ended."""

MARGIN_S = 60.0
"""This lets the supervisors' own limits come first, because their errors say more."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    parser.add_argument("--force", action="store_true", help='ignored, so scripts can pass "$@"')


def main(args: argparse.Namespace) -> int:
    logs.to_stderr(timed=True, quiet=True)
    srun = _first_srun()
    try:
        settings, folder = launch.locate(args, begun="SLURM_RESTART_COUNT" in os.environ)
    except (Problem, OSError):  # The tasks meet the same, and say so.
        return DONE
    # Looks are counted, and not seconds: a job that was suspended has not stalled.
    seen: Hashable = None
    has_ended, looks = False, 0
    tasks = _TasksHere()
    while srun and srun.is_running():
        with contextlib.suppress(OSError, Problem):
            has_ended, now = _look(folder, tasks)
            seen, looks = now, looks + 1 if now == seen else 0
        if looks * LOOK_S > (limit_s := AFTER_THE_END_S if has_ended else _limit_s(settings)):
            why = "the ranks have ended" if has_ended else "no rank has made progress"
            log.warning(f"srun is still waiting after {limit_s:g} s, though {why}. Ending it.")
            with contextlib.suppress(psutil.Error):
                srun.kill()
            break
        time.sleep(LOOK_S)
    return DONE


def _first_srun() -> psutil.Process | None:
    """Return the srun that the script starts next. Any later one is none of our business."""
    with contextlib.suppress(psutil.Error):
        script = psutil.Process(os.getppid())
        for _ in range(round(START_S / LOOK_S)):
            # Parents come first, so this is never the helper that srun forks.
            for child in script.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.name() == "srun":
                        return child
            time.sleep(LOOK_S)
    return None


class _TasksHere:
    """The job's tasks on this node. Their end shows even if they could write nothing."""

    def __init__(self) -> None:
        self._alive: list[psutil.Process] = []
        self._have_run = False

    def have_ended(self) -> bool:
        if not any(process.is_running() for process in self._alive):
            self._alive = list(filter(self._is_a_task, psutil.process_iter()))
        self._have_run |= bool(self._alive)
        return self._have_run and not self._alive

    @staticmethod
    def _is_a_task(process: psutil.Process) -> bool:
        try:
            theirs = process.environ()
        except psutil.Error:
            return False
        names = ("SLURM_JOB_ID", "SLURMD_NODENAME")
        return "SLURM_STEP_ID" in theirs and all(theirs.get(n) == os.environ.get(n) for n in names)


def _look(folder: RunFolder, tasks: _TasksHere) -> tuple[bool, Hashable]:
    """Return whether this job's attempt has ended, and a value that changes while it moves."""
    status = folder.status()
    start = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_RESTART_COUNT', '0')}."
    if not (status.launch or "").startswith(start):  # It still shows an earlier attempt.
        return False, None
    attempt = folder.attempt(status.attempt)
    if status.state != "running" or attempt.failure() or tasks.have_ended():
        return True, status.attempt
    # On a read-only disk the ranks leave no signs, so their absence says nothing.
    return False, watchdog.last_sign(attempt) if os.access(attempt.path, os.W_OK) else object()


def _limit_s(settings: Recipe) -> float:
    """A user's own program need show no progress, unless it is managed."""
    limits = settings.watchdog
    longest_s = max(limits.startup_s + limits.storage_s, limits.stall_s, limits.compile_s)
    return longest_s + MARGIN_S if settings.managed else float("inf")
