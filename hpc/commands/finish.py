"""`hpc finish`: the last line of a batch script. It records the outcome, and requeues if need be.

This happens after srun has returned. Requeueing from a rank would kill the others mid-save.
"""

import argparse
import contextlib
import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hpc.errors import DONE, FAILED, STOPPED, InputError
from hpc.process import logs
from hpc.scheduler import endings, partitions, slurm
from hpc.settings import recipe
from hpc.settings.config import ClusterConfig, Recipe
from hpc.state import attempts, lifecycle, ownership
from hpc.state.attempts import Ending
from hpc.storage import patience
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import follow_up, launch

log = logging.getLogger(__name__)

FAULTS_TO_EXCLUDE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    parser.add_argument("--exit-status", type=int, metavar="N", help="what srun returned")
    parser.add_argument("--force", action="store_true", help='ignored, so scripts can pass "$@"')


def main(args: argparse.Namespace) -> int:
    logs.to_stderr(timed=True, quiet=True)
    job_id = slurm.job_id(os.environ)
    if job_id is None:
        raise InputError("hpc finish belongs in a batch script, after srun.")
    _, folder = launch.locate(args, begun=True)
    owner = patiently(lambda: ownership.current(folder), folder.path)
    if owner is None or owner.job_id != job_id or not folder.config.exists():
        # This job never owned the run folder, and srun has already printed why.
        return int(args.exit_status or DONE)
    logs.to_stderr(timed=True)
    settings = recipe.load(str(folder.path))
    patience.set_limit(settings.watchdog.storage_s)

    job = {} if folder.status().is_final else _fields(job_id)
    ending = _ending(settings, job, args.exit_status)
    # The two halves of `close_attempt` are apart here, since the job is requeued even if the
    # second fails.
    status = patiently(lambda: attempts.decide(folder, ending), folder.path)
    is_ending = job.get("JobState", "RUNNING") != "RUNNING"  # Slurm's SIGKILL is seconds away.
    status = _record(folder, status, job_id, ending.max_restarts, is_ending=is_ending)
    log.info(f"The run is {status.state}" + (f": {status.reason}" if status.reason else "."))
    if status.state != "pending":
        launch.forget(args)
        if "SLURM_RESTART_COUNT" in os.environ:
            # If we have requeued it in a grace period, Slurm would do so again when it ends.
            _update(job_id, "Requeue=0")
        return status.exit_status or DONE
    try:
        slurm.outlasting(lambda: _start_again(folder, status, job_id, settings.cluster))
    except (slurm.SlurmError, OSError) as error:
        reason = f"{status.reason}, and Slurm would not queue it again: {error}"
        _record(folder, attempts.as_stopped(status, reason), job_id)
        log.warning(f"{reason}\n{lifecycle.how_to_go_on(folder)}")
        return FAILED
    return STOPPED


def _fields(job_id: str) -> dict[str, str]:
    """Return what Slurm says of the job. With no answer, assume that it is still running."""
    try:
        return slurm.job_fields(job_id)
    except slurm.SlurmError as error:
        log.warning(f"Slurm did not say how the job is: {error}")
        return {"JobState": "RUNNING"}


def _ending(settings: Recipe, job: Mapping[str, str], exit_status: int | None) -> Ending:
    is_cancelled = job and endings.fate(job) == "cancelled"  # Requeueing would undo that.
    return Ending(
        exit_status=exit_status,
        stop_reason=endings.why_slurm_stops(job),
        cancel_reason=attempts.SCANCELLED if is_cancelled else None,
        is_preempted=endings.is_preempted(job),
        max_restarts=settings.cluster.max_restarts if settings.managed else None,
        requeues=settings.managed,
    )


def _record(
    folder: RunFolder, status: Status, job_id: str, max_restarts: int | None = None, *,
    is_ending: bool = False,
) -> Status:  # fmt: skip
    """Write the outcome, and return it. A run goes on even if that can't be done."""
    # Slurm fails a job whose log it can't open, so then a requeue would come too soon.
    is_closed = folder.job_log.exists() and not os.access(folder.job_log, os.W_OK)
    waits = not is_ending and (is_closed or status.state == "completed")
    try:
        write = partial(attempts.record, folder, status)
        return patiently(
            write, folder.path, limit_s=patience.limit_s() * waits, pauses_s=(0.5, 0.5)
        )
    except StorageFailed as error:
        trouble = str(error)
    log.warning(trouble)
    unrecorded = int(os.environ.get("SLURM_RESTART_COUNT", 0)) - status.restarts
    if status.state == "pending" and unrecorded >= (max_restarts or 0):
        status = replace(status, state="failed", reason=trouble, exit_status=FAILED)
    if status.state != "pending":  # `hpc status` finds it there, for as long as Slurm keeps it.
        line = " ".join((status.reason or trouble).split())
        _update(job_id, f"Comment={slurm.COMMENT_START}{line}")
    return status


def _start_again(folder: RunFolder, status: Status, job_id: str, cluster: ClusterConfig) -> None:
    job = slurm.job_fields(job_id)  # Ask again, in case a cancel has just come.
    fate = endings.fate(job)
    if fate == "cancelled":
        reason = attempts.CANCELLED if folder.cancel_request.exists() else attempts.SCANCELLED
        _record(folder, attempts.as_cancelled(status, reason), job_id)
        return
    exclude = _nodes_to_exclude(status, job)
    if fate != "requeued" and (
        exclude or not endings.leaves_requeue_to_slurm(job, status.preemptions)
    ):
        try:
            slurm.call("scontrol", "requeue", job_id)
        except slurm.SlurmError as error:
            if error.unanswered:
                raise
            log.info(f"Slurm would not requeue the job ({error}), so a new one follows it.")
            follow_up.submit(folder, job_id, job, exclude, cluster.omit, cluster.max_parallel)
            return
    if exclude:
        _update(job_id, f"ExcNodeList={exclude}")


def _update(job_id: str, setting: str) -> None:
    try:
        slurm.call("scontrol", "update", f"JobId={job_id}", setting)
    except slurm.SlurmError as error:
        log.info(f"Slurm did not take {setting.partition('=')[0]}: {error}")


def _nodes_to_exclude(status: Status, job: Mapping[str, str]) -> str | None:
    counts = Counter(status.failed_hosts)
    suspects = {host for host, faults in counts.items() if faults >= FAULTS_TO_EXCLUDE}
    if not suspects or "Partition" not in job:
        return None
    partition = job["Partition"].split(",")
    left: set[str] = set()
    with contextlib.suppress(slurm.SlurmError):
        left = {node.name for node in partitions.nodes() if node.partition in partition} - suspects
    names = ",".join(sorted(suspects))
    # While a job ends, its NumNodes counts only the nodes that are still busy.
    least, is_range, _ = job["NumNodes"].partition("-")
    if len(left) < int(least if is_range else os.environ.get("SLURM_JOB_NUM_NODES", least)):
        log.warning(f"{names} keeps failing, but the job could not start without it.")
        return None
    log.info(f"Excluding {names}, which failed more than once.")
    already = job.get("ExcNodeList", "(null)")
    return names if already == "(null)" else f"{already},{names}"
