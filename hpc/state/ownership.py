"""Which job or process owns a run folder. Two live jobs never share one, and a dead job blocks
none.

Each claim is a new numbered file, and the highest number owns the folder. Creating a file
exclusively is atomic on network file systems, where `flock` is not to be relied on.
"""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from hpc.errors import InputError
from hpc.scheduler import slurm
from hpc.storage import files
from hpc.storage.runfolder import RunFolder

SILENCE_S = 900
"""If we can't check whether an owner is alive, it counts as dead once status.json is this old. That
is long enough for differences between the nodes' clocks not to matter."""

FORGOTTEN_S = 60
"""If Slurm does not know a job that wrote status.json within this time, the job must be running on
another cluster that shares the file system. Slurm remembers its own jobs for minutes."""


@dataclass(frozen=True, kw_only=True)
class Owner:
    """A Slurm job, one step of a job, or a process."""

    job_id: str | None = None
    cluster: str | None = None
    step: str | None = None
    batch: bool = False
    """A batch job keeps the folder when its step ends, because it may be requeued."""

    host: str | None = None
    pid: int | None = None
    started: float | None = None
    """The start time tells this process from a later one with the same pid."""

    folder: str | None = None
    """The folder's path. In a copy of the folder it does not match, so the claim has no effect
    there."""

    @classmethod
    def this_process(cls) -> Self:
        return cls(host=socket.gethostname(), pid=os.getpid(), started=_started(os.getpid()))

    def __str__(self) -> str:
        return f"job {self.job_id}" if self.job_id else f"process {self.pid} on {self.host}"


def current(folder: RunFolder) -> Owner | None:
    return _newest_claim(folder)[1]


def former_place(folder: RunFolder, owner: Owner | None) -> Path | None:
    """Return where the folder was when it was claimed, if it has been moved or copied since."""
    is_elsewhere = owner and owner.folder not in (None, str(folder.path.resolve()))
    return Path(str(owner.folder)) if owner and is_elsewhere else None


def is_a_copy(folder: RunFolder, owner: Owner | None) -> bool:
    """A folder that was moved is still its job's, and a copy is not."""
    place = former_place(folder, owner)
    return place is not None and os.path.exists(_claims(RunFolder(place)))  # noqa: PTH110


def is_alive(folder: RunFolder, owner: Owner | None) -> bool:
    return look_up(folder, owner)[0]


def look_up(folder: RunFolder, owner: Owner | None) -> tuple[bool, slurm.Job | None]:
    """Return whether the owner is alive, and what Slurm says of its job. Slurm is asked once."""
    if owner is None or is_a_copy(folder, owner):
        return False, None
    if not owner.job_id:
        return _process_is_alive(folder, owner), None
    try:
        if owner.step and not owner.batch:
            return slurm.step_is_alive(owner.job_id, owner.step, owner.cluster), None
        job = slurm.job(owner.job_id, owner.cluster)
    except slurm.SlurmError:
        if former_place(folder, owner):
            return False, None
        # Between a stop and its requeue, and in the queue, a live job writes nothing.
        waits = slurm.is_configured() and owner.batch
        if waits and folder.status().state == "pending":
            return True, None
        return _written_lately(folder, SILENCE_S, "running", *["stopped"] * waits), None
    if former_place(folder, owner):
        return bool(job and job.alive), job
    return job.alive if job else _written_lately(folder, FORGOTTEN_S, "running"), job


def _process_is_alive(folder: RunFolder, owner: Owner) -> bool:
    if owner.host == socket.gethostname() and owner.pid and owner.started is not None:
        started = _started(owner.pid)
        return started is not None and abs(started - owner.started) < 1
    is_known = owner.host and not former_place(folder, owner)
    return bool(is_known) and _written_lately(folder, SILENCE_S, "pending", "running")


def claim(
    folder: RunFolder, owner: Owner, *, successor_of: Owner | None = None, patience_s: float = 0
) -> None:
    """Take the folder, unless a live owner has it who is not `successor_of`."""
    _claims(folder).mkdir(parents=True, exist_ok=True)
    owner = replace(owner, folder=str(folder.path.resolve()))
    deadline = time.monotonic() + patience_s
    while True:
        number, holder = _newest_claim(folder)
        if holder and _blocks(folder, holder, owner, successor_of):
            if time.monotonic() >= deadline:
                raise InputError(
                    f"{folder.path} is in use by {holder}.\n"
                    "Stop that with `hpc cancel`, or choose another run.dir."
                )
            time.sleep(0.5)
            continue
        try:
            files.create(_claims(folder) / str(number + 1), json.dumps(asdict(owner)))
        except FileExistsError:
            continue
        return


def release(folder: RunFolder) -> None:
    claim(folder, Owner(), successor_of=current(folder))


def hand_over(folder: RunFolder, job_id: str, cluster: str | None = None) -> None:
    """Give the folder to the job that its owner has just queued."""
    claim(folder, Owner(job_id=job_id, cluster=cluster, batch=True), successor_of=current(folder))


def _blocks(folder: RunFolder, holder: Owner, owner: Owner, predecessor: Owner | None) -> bool:
    if holder in (owner, predecessor):
        return False
    if holder.job_id and holder.job_id == owner.job_id:
        other_step = holder.step not in (None, owner.step) and owner.step is not None
        return other_step and is_alive(folder, replace(holder, batch=False))
    return is_alive(folder, holder)


def _claims(folder: RunFolder) -> Path:
    return folder.logs / "owners"


def _newest_claim(folder: RunFolder) -> tuple[int, Owner | None]:
    number = max((int(f.name) for f in _claims(folder).glob("*") if f.name.isdigit()), default=0)
    for _ in range(20 if number else 0):
        try:
            return number, files.to_dataclass(Owner, files.read_json(_claims(folder) / str(number)))
        except InputError:  # The file is empty: its writer is about to fill it, or has died.
            time.sleep(0.1)
    return number, None


def _started(pid: int) -> float | None:
    """Return when a process started, in seconds since boot, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return float(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None


def _written_lately(folder: RunFolder, within_s: float, *states: str) -> bool:
    if not folder.status_file.exists() or folder.status().state not in states:
        return False
    return time.time() - folder.status_file.stat().st_mtime < within_s
