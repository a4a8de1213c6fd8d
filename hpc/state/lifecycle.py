"""Changes of a run's state: preparing its folder, and beginning and ending an attempt.

An attempt is one start of the ranks. `next_status` decides whether the run is then requeued.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpc import catalog
from hpc.errors import DONE, FAILED, STOPPED, InputError
from hpc.process import stopping
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import keeping, ownership, postmortem, snapshot
from hpc.storage import files
from hpc.storage.runfolder import FORMAT_VERSION, Failure, RunFolder, Status

RUNS = Path("runs")
CANCELLED = "cancelled by hpc cancel"
SCANCELLED = "cancelled in Slurm"


def folder_name(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.=+-]+", "_", str(part))[:100] for part in parts)


def unused_folder(name: str, *, reserve: bool) -> Path:
    """Return a new path under `runs/`. If it is reserved, no other process gets the same."""
    stem = folder_name(name, time.strftime("%Y%m%d-%H%M%S"))
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    for path in ((RUNS / name).absolute() for name in names):
        with contextlib.suppress(FileExistsError):
            if reserve:
                path.mkdir(parents=True)
            if reserve or not path.exists():
                break
    return path


def check_folder(settings: Recipe, folder: RunFolder, *, force: bool) -> None:
    """Refuse a folder that can't be written, that isn't ours, or that holds another training."""
    nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"run.dir is {folder.path}, but {nearest} is not a writable folder.")
    if not _is_a_run(folder):
        if RunFolder.inside(folder.path):
            raise InputError(f"run.dir is {folder.path}, which holds other runs. Name one run.")
        if clash := next(filter(os.path.lexists, folder.own_files()), None):
            raise InputError(
                f"run.dir is {folder.path}, which is not a run folder and has a {clash.name} "
                "of its own. Choose a new folder."
            )
    if not force:
        refuse_changes(folder, settings.learning_settings())
    if folder.saved_steps() and not settings.run.command:
        settings.in_folder(folder.path).check_going_on(force=force)


def _is_a_run(folder: RunFolder) -> bool:
    """Another program may have left a status.json too."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if {"format_version", "state", "attempt"} <= set(
            json.loads(folder.status_file.read_text())
        ):
            return True
    return (folder.logs / "owners").exists()


def refuse_changes(folder: RunFolder, now: dict[str, object]) -> None:
    """Refuse to go on from a checkpoint with other learning settings than it was trained with."""
    if folder.saved_steps() and (changes := _changes(folder, now)):
        raise InputError(
            f"{folder.path} was trained with other settings: {'; '.join(changes)}.\n"
            "Choose a new run.dir, or pass --force to go on with these."
        )


def record_learning(folder: RunFolder, settings: dict[str, object]) -> None:
    files.write_json(folder.learning, {"format_version": FORMAT_VERSION, "settings": settings})


def is_finished(settings: Recipe, folder: RunFolder) -> bool:
    """Return whether the run has nothing left to do. A user's own program is always run again."""
    done = folder.status().state == "completed" and not settings.run.command
    return done and not _changes(folder, settings.learning_settings())


def _changes(folder: RunFolder, now: dict[str, object]) -> list[str]:
    before = files.read_versioned(folder.learning, FORMAT_VERSION).get("settings")
    if not before:
        return []
    # A key that the run's release did not have was at its default.
    before = catalog.load(catalog.RECIPE_CLASS)().learning_settings() | before
    return [
        change.replace(" None", " unset")
        for key, value in now.items()
        if key in before
        for change in _differences(key, before[key], value)
    ]


def _differences(key: str, before: object, now: object) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _differences(f"{key}.{name}", before.get(name), now.get(name))
    elif before != now:
        yield f"{key} was {before} and is now {now}"


def prepare_folder(
    settings: Recipe, folder: RunFolder, *, force: bool, names_its_data: bool = False
) -> None:
    """Write the recipe and the code into a folder that the caller owns, and mark it pending.

    With `force`, data that the user has named again is taken as it is now.
    """
    before = folder.status()
    keeping.before_a_new_recipe(folder, force=force)
    if first := settings.first_checkpoint():
        keeping.keep_first_weights(first)
    snapshot.take(settings, folder)
    recipe.store(settings, folder)
    folder.cancel_request.unlink(missing_ok=True)
    postmortem.divide_job_log(folder)
    step = max(folder.saved_steps(), default=0)
    is_new = not step
    outdated = {
        folder.index("val"): True,
        folder.index("train"): is_new or (force and names_its_data),
        folder.learning: is_new or force,
        folder.sample: is_new or force,
    }
    for file in (file for file, is_outdated in outdated.items() if is_outdated):
        file.unlink(missing_ok=True)
    folder.write_status(
        Status(
            step=step,
            total_steps=before.total_steps,
            restarts=before.restarts,
            attempt=before.attempt,
            fault_step=step,
            started_at=before.started_at,
            gpu_s=before.gpu_s,
        )
    )


def record_job(folder: RunFolder, job_id: str, cluster: str | None = None) -> None:
    # This comes first: once the job owns the folder, only it may write.
    folder.update_status(job_id=job_id)
    ownership.hand_over(folder, job_id, cluster)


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


def next_status(
    status: Status, failure: Failure | None, *, saved_step: int, max_restarts: int | None
) -> Status:
    """Decide what follows an attempt that stopped (`failure` is None) or failed.

    "pending" means that it is to start again. With `max_restarts` None, nothing can restart it.
    """
    progress = saved_step > status.fault_step
    status = replace(status, faults=0 if progress else status.faults, fault_step=saved_step)
    if failure is None:
        # A user's own program reports progress only by saving, which it has just done.
        if status.total_steps is None:
            status, progress = replace(status, faults=0), True
        if max_restarts is None:
            return replace(status, state="stopped", exit_status=STOPPED)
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


def end_attempt(
    folder: RunFolder, *, max_restarts: int | None, exit_status: int | None = None
) -> Status:
    """Decide and record what follows the newest attempt. All its ranks must have ended."""
    status = folder.status()
    if status.is_final:
        return status
    status = outcome(folder, max_restarts=max_restarts, exit_status=exit_status)
    return record(folder, status.counted(time.time()))


def outcome(
    folder: RunFolder, *, max_restarts: int | None, exit_status: int | None = None,
    stop_reason: str | None = None,
) -> Status:  # fmt: skip
    """Decide what follows the newest attempt. It writes nothing, so a full disk can't hinder it."""
    status = as_ended(folder, exit_status)
    if status.is_final:
        return status
    if folder.cancel_request.exists():
        return as_cancelled(folder, status)
    failure = None
    if status.state == "stopped":
        status = replace(status, reason=stop_reason or status.reason)
    else:
        failure = postmortem.failure_of(folder, status, exit_status)
    saved_step = max(folder.saved_steps(), default=0)
    return next_status(status, failure, saved_step=saved_step, max_restarts=max_restarts)


def as_ended(folder: RunFolder, exit_status: int | None = None) -> Status:
    """Return the status, also if the ranks have ended in order and could not record that."""
    status = folder.status()
    attempt = folder.attempt(status.attempt)
    if status.state != "running" or not status.launch or attempt.failure():
        return status
    agreed = STOPPED if exit_status == STOPPED else attempt.exit_status()
    return status if agreed is None else _exited(status, agreed, None)


def as_cancelled(folder: RunFolder, status: Status) -> Status:
    reason = CANCELLED if folder.cancel_request.exists() else SCANCELLED
    return replace(status, state="cancelled", reason=reason, exit_status=FAILED)


def record(folder: RunFolder, status: Status) -> Status:
    if status != folder.status():
        folder.write_status(status)
        postmortem.divide_job_log(folder)
    return status


def record_cancellation(folder: RunFolder, reason: str) -> Status:
    return folder.update_status(state="cancelled", reason=reason, exit_status=FAILED)


def record_exit(folder: RunFolder, exit_status: int, stop_reason: str | None) -> Status:
    """Record that every rank has completed, or has saved and stopped."""
    if exit_status != DONE and folder.cancel_request.exists():
        return record_cancellation(folder, CANCELLED)
    status = folder.status()
    status = status.counted(time.time()) if status.state == "running" else status
    return folder.write_status(_exited(status, exit_status, stop_reason))


def _exited(status: Status, exit_status: int, stop_reason: str | None) -> Status:
    if exit_status == DONE:
        return replace(status, state="completed", reason=None, exit_status=DONE)
    reason = stop_reason or "a rank was asked to stop"
    return replace(status, state="stopped", reason=reason, exit_status=STOPPED)


def how_to_go_on(folder: RunFolder) -> str:
    return f"To go on: python -m hpc.submit {shlex.quote(str(folder.path))}"
