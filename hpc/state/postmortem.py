"""Working out why an attempt failed, from the logs and records that its ranks and its job left."""

import contextlib
import errno
import os
import re

from hpc.errors import BAD_INPUT
from hpc.process import logs
from hpc.state import diagnosis
from hpc.storage import files, patience
from hpc.storage.runfolder import Attempt, Failure, RunFolder, Status

_DIVIDER = "-" * 80 + "\n"


def failure_of(folder: RunFolder, status: Status, exit_status: int | None = None) -> Failure:
    """Return what ended an attempt that neither completed nor stopped."""
    output = _job_output(folder)
    attempt = folder.attempt(status.attempt)
    reported = attempt.failure() if status.launch else None
    if reported and not reported.echo:
        return reported
    if re.search(r"oom[-_]kill event", output):
        return Failure(cause=f"the job ran out of memory.\n{diagnosis.MORE_MEMORY}")
    if status.launch and (failure := _vanished(attempt) or reported):
        return failure

    if message := diagnosis.own_error(output):
        if exit_status == BAD_INPUT:
            return Failure(cause=message, exit_status=BAD_INPUT)
        # Once an attempt has begun its failure is recorded, unless the storage has failed too.
        is_passing = status.launch or folder.saved_steps() or diagnosis.kind_of(message) == "shared"
        return Failure(cause=message, transient=bool(is_passing))
    if trouble := _why_unwritable(folder):
        return Failure(cause=trouble, transient=True)
    if not status.launch and folder.script.exists() and not folder.job_log.exists():
        return Failure(cause="the job left no log.\nIs run.dir on storage that the nodes share?")
    cause = "the tasks ended with no message." if status.launch else "the tasks did not start."
    if line := last_log_line(folder):
        cause += f"\nThe job's log ends with: {line}"
    return Failure(cause=cause, transient=True)


def last_log_line(folder: RunFolder) -> str | None:
    """Return the last line of this attempt's job log that is neither ours nor Slurm's routine."""
    routine = re.compile(r"$|.*\*\*\* (JOB|STEP) .* CANCELLED")
    lines = _job_output(folder).splitlines()
    lines = [line for line in lines if not (logs.TIMED_LINE.match(line) or routine.match(line))]
    lines = [line for line in lines if not line.startswith("srun: ")] or lines
    return lines[-1] if lines else None


def _why_unwritable(folder: RunFolder) -> str | None:
    """If nothing can be written, that is why there is no message."""
    space = os.statvfs(folder.path)
    if space.f_bavail and not space.f_flag & os.ST_RDONLY:
        return None
    trouble = f"{folder.path}: {os.strerror(errno.EROFS if space.f_bavail else errno.ENOSPC)}"
    return f"the storage failed: {trouble}.\n{patience.advice(trouble)}"


def _job_output(folder: RunFolder) -> str:
    return files.tail(folder.job_log).rpartition(_DIVIDER)[2]


def _vanished(attempt: Attempt) -> Failure | None:
    """Find a node that died. It is the one whose supervisors left no witness file."""
    witnesses = attempt.witnesses()
    gone = [each for each in files.read_json(attempt.ranks) or [] if each["rank"] not in witnesses]
    if not witnesses or len({each["host"] for each in gone}) != 1:
        return None
    return Failure(
        cause="it vanished, and so did its supervisor. The node died, or both were killed.",
        rank=gone[0]["rank"],
        host=gone[0]["host"],
        transient=True,
        blames_host=True,
    )


def divide_job_log(folder: RunFolder) -> None:
    """Append a divider, so that one attempt's errors are not mistaken for the next one's."""
    if folder.job_log.exists():
        with contextlib.suppress(OSError), folder.job_log.open("a") as file:
            file.write(_DIVIDER)
