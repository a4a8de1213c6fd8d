"""What Slurm has decided about a job that is ending, as far as `scontrol show job` tells."""

import os
from collections.abc import Mapping
from typing import Literal

from hpc.process import stopping
from hpc.scheduler import slurm

Fate = Literal["ours", "requeued", "cancelled"]

REQUEUES_LEFT_TO_SLURM = 3
"""Slurm holds a job once it has requeued it MaxBatchRequeue times, which is 5 by default."""


def slurm_verdict(job: Mapping[str, str], restarts: int, *, preemption_cancels: bool) -> Fate:
    """Tell from `scontrol show job` what Slurm has already decided about a job that is ending.

    A cancel, a requeue and the time limit all send SIGTERM and show as COMPLETING.
    """
    if int(job.get("Restarts", 0)) > restarts:
        return "requeued"
    if job["JobState"] in ("RUNNING", "TIMEOUT") or job.get("Reason") in ("TimeLimit", "NodeDown"):
        return "ours"
    preempted = is_preempted(job) and preemption_cancels and job["JobState"] != "CANCELLED"
    return "ours" if preempted else "cancelled"


def is_preempted(job: Mapping[str, str]) -> bool:
    return job.get("PreemptTime", "None") != "None"


def why_slurm_stops(job: Mapping[str, str]) -> str | None:
    """Return Slurm's reason for ending the job. The ranks could not tell it from the SIGTERM."""
    if job.get("Reason") == "TimeLimit":
        return stopping.TIME_LIMIT
    return "it was preempted" if is_preempted(job) else None


def fate(job: Mapping[str, str]) -> Fate:
    cancels = is_preempted(job) and not _preemption_requeues(job)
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


def leaves_requeue_to_slurm(job: Mapping[str, str], preemptions: int) -> bool:
    """Since 24.05, Slurm itself requeues a job that ends within a preemption's grace period.

    If we did it first, Slurm would do so once more at the job's next end, or record that end as a
    preemption. That is still better than a held job, and our own requeues don't count toward that.
    """
    if preemptions > REQUEUES_LEFT_TO_SLURM:
        return False
    in_grace = is_preempted(job) and job["JobState"] == "RUNNING"
    return in_grace and slurm.version() >= (24, 5) and _preemption_requeues(job)
