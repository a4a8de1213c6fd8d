"""The local launcher does on one machine what srun and the batch script do on a cluster."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hpc.errors import DONE, STOPPED
from hpc.node import children
from hpc.process import stopping
from hpc.scheduler import layout
from hpc.scheduler.layout import Layout
from hpc.scheduler.ranks import Place
from hpc.settings.config import Recipe
from hpc.state import attempts, ownership
from hpc.state.attempts import Ending
from hpc.state.follow import Display
from hpc.storage import patience
from hpc.storage.patience import patiently
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import launch

GRACE_S = 2
"""How long the other supervisors get to end by themselves once one has failed."""


def run_each(runs: Sequence[tuple[Recipe, RunFolder]], ranks: Layout) -> list[int]:
    """Run one after the other, and return their exit statuses."""
    stopping.listen()
    return [_run(recipe, folder, ranks) for recipe, folder in runs]


def _run(recipe: Recipe, folder: RunFolder, ranks: Layout) -> int:
    patience.set_limit(recipe.watchdog.storage_s)
    max_restarts = recipe.cluster.max_restarts if recipe.managed else None
    with Display(folder, relay_all=not recipe.runs_own_code) as display:
        status = folder.status()
        while status.state == "pending":
            if stopping.received():
                ending = Ending(agreed=STOPPED, stop_reason=stopping.reason())
                status = attempts.close_attempt(folder, ending)
                break
            ending = Ending(exit_status=_attempt(folder, ranks, display), max_restarts=max_restarts)
            close = partial(attempts.close_attempt, folder, ending)
            status = patiently(close, folder.path, urgent=True)
            display.update(status)
    with contextlib.suppress(OSError):
        ownership.release(folder)  # This process may live on, for the rest of a sweep.
    return display.conclude(status)


def _attempt(folder: RunFolder, ranks: Layout, display: Display) -> int:
    env = {name: value for name, value in os.environ.items() if name != launch.FOLLOW_UP_VARIABLE}
    env |= {
        launch.LOCAL_VARIABLE: secrets.token_hex(4),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder.code), env.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": ",".join(
            layout.local_gpus()[: ranks.gpus_per_node] if ranks.gpus_per_node else []
        ),
    }
    size = ranks.world_size
    output = patiently(lambda: folder.job_log.open("ab"), folder.job_log)
    with output, contextlib.ExitStack() as stack:
        tasks = []
        for rank in range(size):
            place = Place(rank=rank, world_size=size, local_rank=rank, tasks_on_node=size)
            task = children.running(
                [sys.executable, "-P", "-m", "hpc", "run", str(folder.path)],
                env | place.variables(),
                stdin=subprocess.DEVNULL if rank else None,  # Rank 0 can be debugged.
                stdout=output,
                stderr=output,
            )
            tasks.append(stack.enter_context(task))
        return _wait(tasks, folder, display)


def _wait(tasks: Sequence[subprocess.Popen[bytes]], folder: RunFolder, display: Display) -> int:
    """Wait until all tasks have ended, or soon after one fails. Return that one's status."""
    first_bad, deadline, told = DONE, float("inf"), False
    status = Status()
    while True:
        exits = [task.poll() for task in tasks]
        with contextlib.suppress(OSError):
            status = folder.status()
            display.update(status)
        if not first_bad and (bad := [code for code in exits if code not in (None, DONE, STOPPED)]):
            first_bad, deadline = bad[0], time.monotonic() + GRACE_S
        if None not in exits or time.monotonic() > deadline:
            return first_bad
        # Pass a signal on only when every task has opened its log, and so can handle signals.
        last_logs = map(folder.attempt(status.attempt).log, range(len(tasks)))
        if not told and stopping.received() and status.launch and all(map(Path.exists, last_logs)):
            told = True
            display.say("Stopping. To end at once, with no chance to save, press Ctrl-\\.")
            for task in tasks:
                task.send_signal(stopping.received()[0])
        time.sleep(0.1)
