"""Beginning and closing an attempt, which is one start of the ranks.

Whoever sees an attempt end describes that in an `Ending`. `decide` makes the next status of it, and
`record` writes that. Under Slurm it happens twice: rank 0 closes the attempt as "stopped", and
`hpc finish`, which can requeue the job, turns that into "pending".
"""

import time
from dataclasses import dataclass, field, replace

from hpc.errors import DONE, FAILED, STOPPED
from hpc.process import stopping
from hpc.state import postmortem
from hpc.storage.runfolder import Failure, RunFolder, Status

CANCELLED = "cancelled by hpc cancel"
SCANCELLED = "cancelled in Slurm"


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What the caller knows of an attempt's end. The run folder tells the rest."""

    agreed: int | None = None
    """DONE or STOPPED, if the caller has seen every rank complete, or save and stop."""

    exit_status: int | None = None
    """What srun or the local tasks returned."""

    stop_reason: str | None = None
    cancel_reason: str | None = None
    is_preempted: bool = False

    max_restarts: int | None = None
    """It is None if the caller can't start the run again."""

    requeues: bool = False
    """Whether a stop, too, is followed by another start. That needs Slurm."""

    at: float | None = field(default_factory=time.time)
    """When the ranks gave up their GPUs, if that is known."""


def begin_attempt(
    folder: RunFolder, *, launch: str, master: str | None, job_id: str | None, gpus: int = 0
) -> Status:
    on_disk = [int(path.name.partition("-")[2]) for path in folder.logs.glob("attempt-[0-9]*")]
    number = max([folder.status().attempt, *on_disk]) + 1
    status = folder.update_status(
        state="running",
        restarts=number - 1,
        job_id=job_id,
        reason=None,
        exit_status=None,
        attempt=number,
        launch=launch,
        master=master,
        started_at=folder.status().started_at or time.time(),
        gpus=gpus,
        counted_at=time.time(),
    )
    folder.attempt(number).path.mkdir(parents=True, exist_ok=True)
    return status


def close_attempt(folder: RunFolder, ending: Ending) -> Status:
    """Decide and record what follows the newest attempt. All its ranks must have ended."""
    return record(folder, decide(folder, ending))


def decide(folder: RunFolder, ending: Ending) -> Status:
    """Return what follows the newest attempt. It writes nothing, so a full disk can't hinder it."""
    status = folder.status()
    if status.is_final:
        return status
    if status.launch and ending.at:
        status = status.counted(ending.at)
    status = replace(status, preemptions=status.preemptions + ending.is_preempted)

    status = as_ended(folder, status, ending)
    if status.state == "completed":
        return status
    if reason := CANCELLED if folder.cancel_request.exists() else ending.cancel_reason:
        return as_cancelled(status, reason)
    failure = None
    if status.state == "stopped":
        status = replace(status, reason=ending.stop_reason or status.reason)
        if not ending.requeues:
            return status
    else:
        failure = postmortem.failure_of(folder, status, ending.exit_status)
    saved_step = max(folder.saved_steps(), default=0)
    return next_status(status, failure, saved_step=saved_step, max_restarts=ending.max_restarts)


def as_ended(folder: RunFolder, status: Status, ending: Ending) -> Status:
    """Return the status as completed or stopped, if that is how all the ranks have ended."""
    agreed, attempt = ending.agreed, folder.attempt(status.attempt)
    if agreed is None and status.state == "running" and status.launch and not attempt.failure():
        # Rank 0 may have been unable to record it.
        agreed = STOPPED if ending.exit_status == STOPPED else attempt.exit_status()
    if agreed is None:
        return status
    if agreed == DONE:
        return replace(status, state="completed", reason=None, exit_status=DONE)
    return as_stopped(status, "a rank was asked to stop")


def as_stopped(status: Status, reason: str) -> Status:
    return replace(status, state="stopped", reason=reason, exit_status=STOPPED)


def as_cancelled(status: Status, reason: str) -> Status:
    return replace(status, state="cancelled", reason=reason, exit_status=FAILED)


def next_status(
    status: Status, failure: Failure | None, *, saved_step: int, max_restarts: int | None
) -> Status:
    """Decide what follows an attempt that stopped (`failure` is None) or failed.

    "pending" means that it is to start again. With `max_restarts` None, no failure restarts it.
    """
    progress = saved_step > status.fault_step
    status = replace(status, faults=0 if progress else status.faults, fault_step=saved_step)
    if failure is None:
        # A user's own program reports progress only by saving, which it has just done.
        if status.total_steps is None:
            status, progress = replace(status, faults=0), True
        # A preemption never counts as a fault. A time limit counts if nothing was saved before it,
        # or the job would be requeued for ever.
        if progress or status.reason != stopping.TIME_LIMIT:
            return replace(status, state="pending", launch=None, exit_status=None)
        cause = "the time limit came before any progress. Raise cluster.time."
        failure = Failure(cause=cause, transient=True)

    failed = replace(status, state="failed", reason=str(failure), exit_status=failure.exit_status)
    if not failure.transient or max_restarts is None:
        return failed
    if status.faults >= max_restarts:
        ending = f"Gave up after {status.faults} restarts without progress (cluster.max_restarts)."
        return replace(failed, reason=f"{failure}\n{ending}")
    return replace(
        failed,
        state="pending",
        launch=None,
        exit_status=None,
        faults=status.faults + 1,
        failed_hosts=status.failed_hosts + [str(failure.host)] * failure.blames_host,
    )


def record(folder: RunFolder, status: Status) -> Status:
    if status != folder.status():
        folder.write_status(status)
        if status.state not in ("completed", "stopped"):  # Those leave no error in the log.
            postmortem.divide_job_log(folder)
    return status
