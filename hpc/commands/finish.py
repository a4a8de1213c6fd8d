"""`hpc finish`: the last line of a batch script. It records the outcome, and requeues if need be.

This happens after srun has returned. Requeueing from a rank would kill the others mid-save.
"""

import argparse
import contextlib
import logging
import os
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from hpc.errors import DONE, FAILED, STOPPED, InputError
from hpc.process import logs, stopping
from hpc.scheduler import batch_script, partitions, slurm
from hpc.settings import recipe
from hpc.state import lifecycle, ownership
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import launch

log = logging.getLogger(__name__)

FAULTS_TO_EXCLUDE = 2

_SAME_JOB = {
    "Partition": "partition", "Account": "account", "QOS": "qos", "TimeLimit": "time",
    "CPUs/Task": "cpus-per-task", "Features": "constraint", "ExcNodeList": "exclude",
    "MinMemoryNode": "mem",
}  # fmt: skip
"""These map scontrol's field names to sbatch options. A follow-up job needs them, because a
hand-written script may have been given them on sbatch's command line."""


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
    job = slurm.job_fields(job_id)
    if (reason := _why_slurm_stops(job)) and folder.status().state == "stopped":
        folder.update_status(reason=reason)

    if not _was_cancelled(folder, job):
        max_restarts = settings.cluster.max_restarts if settings.managed else None
        lifecycle.end_attempt(folder, max_restarts=max_restarts, exit_status=args.exit_status)
    status = folder.status()
    log.info(f"The run is {status.state}" + (f": {status.reason}" if status.reason else "."))
    if status.state != "pending":
        launch.forget(args)
        return status.exit_status or DONE
    try:
        _start_again(folder, status, job_id)
    except slurm.SlurmError as error:
        reason = f"{status.reason}, and Slurm would not queue it again: {error}"
        folder.update_status(state="stopped", reason=reason, exit_status=STOPPED)
        log.warning(f"{reason}\n{lifecycle.how_to_go_on(folder)}")
        return FAILED
    return STOPPED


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
    cancels = _is_preempted(job) and (
        job.get("Requeue") == "0"
        or "PreemptMode=REQUEUE"
        not in slurm.call_with_retries(
            "scontrol", "show", "partition", job["Partition"].partition(",")[0]
        )
    )
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return slurm_verdict(job, restarts, preemption_cancels=cancels)


def _was_cancelled(folder: RunFolder, job: Mapping[str, str]) -> bool:
    """Return whether the job was cancelled, and record it if so. Requeueing would undo a cancel."""
    if _fate(job) != "cancelled" or folder.status().state == "completed":
        return False
    asked = folder.cancel_request.exists()
    lifecycle.record_cancellation(folder, lifecycle.CANCELLED if asked else lifecycle.SCANCELLED)
    return True


def _start_again(folder: RunFolder, status: Status, job_id: str) -> None:
    job = slurm.job_fields(job_id)  # Ask again, in case a cancel has just come.
    if _was_cancelled(folder, job):
        return
    exclude = _nodes_to_exclude(status, job)
    if _fate(job) != "requeued":
        try:
            slurm.call_with_retries("scontrol", "requeue", job_id)
        except slurm.SlurmError as error:
            log.info(f"Slurm would not requeue the job ({error}), so a new one follows it.")
            _follow_up(folder, job_id, job, exclude)
            return
    if exclude:
        try:
            slurm.call("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={exclude}")
        except slurm.SlurmError as error:
            log.warning(f"could not exclude {exclude}: {error}")


def _nodes_to_exclude(status: Status, job: Mapping[str, str]) -> str | None:
    counts = Counter(status.failed_hosts)
    suspects = {host for host, faults in counts.items() if faults >= FAULTS_TO_EXCLUDE}
    if not suspects:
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


def _follow_up(folder: RunFolder, job_id: str, job: Mapping[str, str], exclude: str | None) -> None:
    """Submit the same script again, to start when this job has ended."""
    script = folder.logs / f"job-{job_id}.sbatch"
    script.write_text(slurm.call("scontrol", "write", "batch_script", job_id, "-"))
    options = [f"--dependency=afterany:{job_id}", f"--chdir={os.environ['SLURM_SUBMIT_DIR']}"]
    if not (folder.script.exists() and folder.script.read_text() == script.read_text()):
        options += _command_line_options(job)
    if exclude:
        options.append(f"--exclude={exclude}")
    task = job_id.partition("_")[2]
    if task:
        options.append(f"--array={task}")
    env = {launch.FOLLOW_UP_VARIABLE: str(folder.path)}
    new_id = batch_script.queue(script, options, env, arguments=[str(folder.path)])
    lifecycle.record_job(folder, f"{new_id}_{task}" if task else new_id)
    log.info(f"Submitted job {new_id}.")


def _command_line_options(job: Mapping[str, str]) -> list[str]:
    given = {option: job.get(field) for field, option in _SAME_JOB.items()}
    given |= {
        "nodes": os.environ.get("SLURM_JOB_NUM_NODES"),
        "ntasks-per-node": os.environ.get("SLURM_NTASKS_PER_NODE"),
        "gpus-per-node": os.environ.get("SLURM_GPUS_PER_NODE"),
    }
    options = [f"--{k}={v}" for k, v in given.items() if v not in (None, "(null)", "0")]
    return options + ["--no-requeue"] * (job.get("Requeue") == "0")
