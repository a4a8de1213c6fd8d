"""`hpc finish`: the last line of a batch script. It records the outcome, and requeues if need be.

This happens after srun has returned. Requeueing from a rank would kill the others mid-save.
"""

import argparse
import contextlib
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from hpc.errors import DONE, FAILED, STOPPED, InputError
from hpc.process import logs, stopping
from hpc.scheduler import partitions, slurm
from hpc.settings import recipe
from hpc.state import lifecycle, ownership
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
    owner = ownership.current(folder)
    if owner is None or owner.job_id != job_id or not folder.config.exists():
        # This job never owned the run folder, and srun has already printed why.
        return int(args.exit_status or DONE)
    logs.to_stderr(timed=True)
    settings = recipe.load(str(folder.path))
    job = _fields(job_id)
    if (reason := _why_slurm_stops(job)) and folder.status().state == "stopped":
        folder.update_status(reason=reason)

    if not _was_cancelled(folder, job):
        max_restarts = settings.cluster.max_restarts if settings.managed else None
        lifecycle.end_attempt(folder, max_restarts=max_restarts, exit_status=args.exit_status)
    status = folder.status()
    log.info(f"The run is {status.state}" + (f": {status.reason}" if status.reason else "."))
    if status.state != "pending":
        launch.forget(args)
        if int(job.get("Restarts", 0)):
            # If we have requeued it in a grace period, Slurm would do so again when it ends.
            with contextlib.suppress(slurm.SlurmError):
                slurm.call("scontrol", "update", f"JobId={job_id}", "Requeue=0")
        return status.exit_status or DONE
    try:
        _start_again(folder, status, job_id, settings.cluster.omit)
    except slurm.SlurmError as error:
        reason = f"{status.reason}, and Slurm would not queue it again: {error}"
        folder.update_status(state="stopped", reason=reason, exit_status=STOPPED)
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


Fate = Literal["ours", "requeued", "cancelled"]


def slurm_verdict(job: Mapping[str, str], restarts: int, *, preemption_cancels: bool) -> Fate:
    """Tell from `scontrol show job` what Slurm has already decided about a job that is ending.

    A cancel, a requeue and the time limit all send SIGTERM and show as COMPLETING.
    """
    if int(job.get("Restarts", 0)) > restarts:
        return "requeued"
    if job["JobState"] in ("RUNNING", "TIMEOUT") or job.get("Reason") in ("TimeLimit", "NodeDown"):
        return "ours"
    preempted = _is_preempted(job) and preemption_cancels and job["JobState"] != "CANCELLED"
    return "ours" if preempted else "cancelled"


def _is_preempted(job: Mapping[str, str]) -> bool:
    return job.get("PreemptTime", "None") != "None"


def _why_slurm_stops(job: Mapping[str, str]) -> str | None:
    """Return Slurm's reason for ending the job. The ranks could not tell it from the SIGTERM."""
    if job.get("Reason") == "TimeLimit":
        return stopping.TIME_LIMIT
    return "it was preempted" if _is_preempted(job) else None


def _fate(job: Mapping[str, str]) -> Fate:
    cancels = _is_preempted(job) and not _preemption_requeues(job)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return slurm_verdict(job, restarts, preemption_cancels=cancels)


def _preemption_requeues(job: Mapping[str, str]) -> bool:
    """Return True only if that is certain. Otherwise a preemption could be taken for a cancel."""
    try:
        partition = job["Partition"].partition(",")[0]
        said = slurm.call_with_retries("scontrol", "--all", "show", "partition", partition)
        mode = "cluster"
        if job.get("QOS", "(null)") != "(null)":  # A QOS's own mode wins over the partition's.
            query = ["show", "qos", job["QOS"], "format=PreemptMode"]
            mode = slurm.call("sacctmgr", "--noheader", "--parsable2", *query).strip()
    except slurm.SlurmError:
        return False
    by_qos = mode in ("cluster", "requeue")
    return job.get("Requeue") != "0" and "PreemptMode=REQUEUE" in said and by_qos


def _is_requeued_on_exit(job: Mapping[str, str]) -> bool:
    """Since 24.05, Slurm itself requeues a job that ends within a preemption's grace period.

    If we did it first, Slurm would do so once more at the job's next end, or record that end as a
    preemption.
    """
    in_grace = _is_preempted(job) and job["JobState"] == "RUNNING"
    return in_grace and slurm.version() >= (24, 5) and _preemption_requeues(job)


def _was_cancelled(folder: RunFolder, job: Mapping[str, str]) -> bool:
    """Return whether the job was cancelled, and record it if so. Requeueing would undo a cancel."""
    if _fate(job) != "cancelled" or folder.status().state == "completed":
        return False
    asked = folder.cancel_request.exists()
    lifecycle.record_cancellation(folder, lifecycle.CANCELLED if asked else lifecycle.SCANCELLED)
    return True


def _start_again(folder: RunFolder, status: Status, job_id: str, omit: Sequence[str]) -> None:
    job = _fields(job_id)  # Ask again, in case a cancel has just come.
    if _was_cancelled(folder, job):
        return
    exclude = _nodes_to_exclude(status, job)
    if _fate(job) != "requeued" and (exclude or not _is_requeued_on_exit(job)):
        try:
            slurm.call_with_retries("scontrol", "requeue", job_id)
        except slurm.SlurmError as error:
            log.info(f"Slurm would not requeue the job ({error}), so a new one follows it.")
            follow_up.submit(folder, job_id, job, exclude, omit)
            return
    if exclude:
        try:
            slurm.call("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={exclude}")
        except slurm.SlurmError as error:
            log.warning(f"could not exclude {exclude}: {error}")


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
    if len(left) < int(job["NumNodes"].partition("-")[0]):
        log.warning(f"{names} keeps failing, but the job could not start without it.")
        return None
    log.info(f"Excluding {names}, which failed more than once.")
    already = job.get("ExcNodeList", "(null)")
    return names if already == "(null)" else f"{already},{names}"
