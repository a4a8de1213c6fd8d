"""A run's current status: status.json, corrected by checking that its job or process is alive."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from hpc.scheduler import slurm
from hpc.state import attempts, ownership, postmortem
from hpc.state.attempts import Ending
from hpc.storage import files
from hpc.storage.runfolder import RunFolder, Status

ASK_SLURM_S = 60
"""The time between queries to Slurm's controller. It is long because the whole cluster shares that.
"""

LOOK_S = 0.5


def read(folder: RunFolder) -> tuple[Status, bool]:
    """Return the status, and whether a job or process still has the run. Nothing is written."""
    owner = ownership.current(folder)
    alive, job = ownership.look_up(folder, owner)
    # Read the status after that check, so that it includes the last write of an owner that has just
    # ended.
    status = folder.status()
    alive = alive or ownership.current(folder) != owner
    if status.is_final:
        return status, alive

    if place := ownership.former_place(folder, owner):
        return _elsewhere(folder, status, place, owner if alive else None), alive

    if alive and job and job.state == "PENDING":
        waiting = "waiting in the queue" + (f" ({job.reason})" if job.reason != "None" else "")
        reason = f"{waiting}, after: {status.reason}" if status.reason else waiting
        return replace(status, state="pending", reason=reason, exit_status=None), alive

    if alive:
        failure = status.state == "running" and folder.attempt(status.attempt).failure()
        if failure:
            state: Any = "pending" if failure.transient else "failed"
            status = replace(status, state=state, reason=str(failure))
        return status, alive

    if (status := attempts.as_ended(folder, status, Ending())).is_final:
        return status, alive
    if why := _why_cancelled(folder, status, job):
        return attempts.as_cancelled(status, why), alive
    if status.state == "stopped":
        return status, alive
    failure = postmortem.failure_of(folder, status)
    if job and job.comment.startswith(slurm.COMMENT_START):
        failure = replace(failure, cause=job.comment.removeprefix(slurm.COMMENT_START), rank=None)
    reason = str(failure) + (f"\nSlurm says: {job.state}." if job and job.state != "FAILED" else "")
    return replace(status, state="failed", reason=reason, exit_status=failure.exit_status), alive


def current(folder: RunFolder) -> Status:
    """Return the status, without a question to Slurm if the run has ended."""
    status = folder.status()
    return status if status.is_final else read(folder)[0]


def watch(folder: RunFolder) -> Iterator[Status]:
    """Yield the status twice a second. The last one comes when no job or process has the run.

    Slurm is asked only because a job may die without writing status.json. The pause between queries
    doubles up to a minute, and starts again when the run's state changes.
    """
    seen, pause_s = None, 1.0
    while True:
        written = folder.status().state
        status, alive = read(folder)
        yield status
        if not alive:
            return
        owner = ownership.current(folder)
        steady = written == seen and owner and owner.job_id
        seen, pause_s = written, min(2 * pause_s, ASK_SLURM_S) if steady else 1.0
        ask_at = time.monotonic() + pause_s
        while time.monotonic() < ask_at and (now := folder.status()).state == written:
            yield now if status.state == "running" else status
            time.sleep(LOOK_S)


def _elsewhere(
    folder: RunFolder, status: Status, place: Path, owner: ownership.Owner | None
) -> Status:
    """Return the status of a run that had not ended when its folder was moved or copied."""
    if owner:
        reason = f"{owner} looks for it at {place}. Move it back, or cancel it."
        return replace(status, reason=reason)
    if status.state == "stopped":
        return status
    how = "copied" if ownership.is_a_copy(folder, ownership.current(folder)) else "moved"
    return attempts.as_stopped(status, f"it was {how} from {place} while it was {status.state}")


def _why_cancelled(folder: RunFolder, status: Status, job: slurm.Job | None) -> str | None:
    if folder.cancel_request.exists():
        return attempts.CANCELLED
    if job:
        return attempts.SCANCELLED if job.state == "CANCELLED" else None
    # Slurm has forgotten the job. Only a cancel takes one out of the queue without a trace.
    if status.job_id and status.state == "pending" and not postmortem.last_log_line(folder):
        return "it left the queue without starting"
    return None


def ranks(folder: RunFolder, status: Status) -> list[dict[str, Any]]:
    """Return each trainer's rank, host, pid and device in the newest attempt."""
    with contextlib.suppress(PermissionError):
        return list((status.launch and files.read_json(folder.attempt(status.attempt).ranks)) or [])
    return []


@dataclass(frozen=True)
class Pace:
    step: int
    loss: float
    images_per_s: float
    left_s: float | None


def pace(folder: RunFolder, status: Status) -> Pace | None:
    """A user's own program may write any lines there, and has a pace only if they are like ours."""
    lines = [line for line in folder.recent_metrics() if _has_a_pace(line)][-20:]
    if not lines:
        return None
    step = max(status.step, lines[-1]["step"])
    left = None if status.total_steps is None else status.total_steps - step
    return Pace(
        step,
        lines[-1]["loss"],
        median(line["images_per_s"] for line in lines),
        None if left is None else left * median(line["step_s"] for line in lines),
    )


def _has_a_pace(line: Any) -> bool:
    keys = ("step", "loss", "images_per_s", "step_s")
    return isinstance(line, dict) and all(isinstance(line.get(key), int | float) for key in keys)
