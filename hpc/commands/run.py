"""`hpc run`: one task of a job, on the host.

This process is the supervisor of one rank. Rank 0's begins an attempt and writes its address in the
run folder, where the others read it. Each then starts its program and watches it.
"""

import argparse
import contextlib
import logging
import os
import time
from functools import partial

from hpc import catalog
from hpc.errors import DONE, FAILED, Problem
from hpc.node import container, network
from hpc.process import logs, stopping
from hpc.scheduler import slurm
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import attempts, lifecycle, ownership
from hpc.state.attempts import Ending
from hpc.storage import files, patience
from hpc.storage.patience import patiently
from hpc.storage.runfolder import RunFolder, Status
from hpc.tasks import launch, stacks
from hpc.tasks.launch import Launch
from hpc.tasks.task import Task

log = logging.getLogger(__name__)

HANDOVER_S = 120
"""A job may start before the `submit` that queued it has handed the folder over."""

STOP_PATIENCE_S = 10
"""How long a task that was told to stop still waits for rank 0, so that all can stop in order."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    parser.add_argument("--force", action="store_true", help="accept changed learning settings")


def main(args: argparse.Namespace) -> int:
    start = launch.from_environment(os.environ)
    first = start.place.rank == 0
    logs.to_stderr(timed=True, quiet=not first)
    try:
        settings, folder = launch.locate(args, begun="SLURM_RESTART_COUNT" in os.environ)
    except Problem:
        if first:
            _release_the_others(start)
        raise
    patience.set_limit(settings.watchdog.storage_s)
    if lifecycle.is_finished(settings, folder):
        log.info(f"{folder.path} is complete already.")
        return DONE
    # After a preemption with a grace period, Slurm starts a job once more when it next ends.
    status = folder.status()
    if "SLURM_RESTART_COUNT" in os.environ and status.is_final and status.job_id == start.job_id:
        log.info(f"{folder.path} is {status.state}, so the job ends without starting it again.")
        return status.exit_status or DONE

    with contextlib.ExitStack() as stack:
        if first:
            wanted = os.environ.get("MASTER_PORT", "")
            port = stack.enter_context(network.reserve_port(int(wanted) if wanted.isdigit() else 0))
            try:
                opening = partial(
                    _open_attempt, args, settings, folder, start, port.getsockname()[1]
                )
                status = patiently(opening, folder.path, urgent=True)
            except Problem:
                _release_the_others(start)
                raise
        elif found := _await_attempt(settings, folder, start):
            status = found
        else:
            # srun returns the highest status, and this must not hide rank 0's BAD_INPUT.
            return FAILED
        exit_status = Task(recipe.load(str(folder.path)), folder, start, status).run()

    if first and start.owner and not start.owner.batch:  # No batch script will run `hpc finish`.
        patiently(lambda: attempts.close_attempt(folder, Ending()), folder.path, limit_s=0)
    return exit_status


def _open_attempt(
    args: argparse.Namespace, settings: Recipe, folder: RunFolder, start: Launch, port: int
) -> Status:
    requeued = "SLURM_RESTART_COUNT" in os.environ or launch.FOLLOW_UP_VARIABLE in os.environ
    submitted = folder.code.resolve() == catalog.ROOT
    filled = submitted or (
        requeued and folder.status_file.exists() and folder.status().job_id == start.job_id
    )
    if not filled:
        recipe.refuse_empty(args.recipe, args.overrides)
        recipe.check_idle_keys([settings], args.recipe, args.overrides)
        container.check(settings.container)
        if not settings.run.command:
            settings.check_inputs(start.place.world_size)
        lifecycle.check_folder(settings, folder, force=args.force)
    if start.owner:
        ownership.claim(folder, start.owner, patience_s=HANDOVER_S * submitted)
        if start.owner.batch and not (submitted or args.evaluate):
            launch.remember(args, folder)
    if not filled:
        lifecycle.prepare_folder(
            container.with_local_image(settings), folder, force=args.force,
            names_its_data=recipe.names_its_data(args.recipe, args.overrides),
        )  # fmt: skip
        log.info(f"Run folder: {folder.path}")
    elif folder.status().state == "running" and folder.status().launch != start.name:
        # Slurm restarted the job before `hpc finish` ran, or that could write nothing.
        ending = Ending(max_restarts=settings.cluster.max_restarts, requeues=True, at=None)
        status = attempts.decide(folder, ending)
        if status.state != "completed":  # The ranks will find that for themselves.
            attempts.record(folder, status)
        if status.state not in ("pending", "completed"):
            raise Problem(status.reason)
        log.warning(f"starting again after: {status.reason}")

    peers = [host for host in dict.fromkeys(start.hosts) if host != launch.host_name(os.environ)]
    address = network.LOOPBACK
    if peers:
        peers.append(os.environ.get("SLURM_SRUN_COMM_HOST", peers[0]))
        address = os.environ.get("MASTER_ADDR") or network.address_for(peers)
        if address == "localhost" or address.startswith("127."):
            log.warning(f"the other nodes can't reach MASTER_ADDR={address}, so it is not used.")
            address = network.address_for(peers)
    master = f"{address}:{port}"
    return attempts.begin_attempt(
        folder, launch=start.name, master=master, job_id=start.job_id, gpus=launch.gpus(os.environ)
    )


def _release_the_others(start: Launch) -> None:
    """Signal the other tasks. Without --kill-on-bad-exit, they would wait for rank 0 in vain."""
    if start.owner and start.owner.step and start.place.world_size > 1:
        with contextlib.suppress(slurm.SlurmError):
            slurm.call("scancel", "--signal=TERM", f"{start.job_id}.{start.owner.step}")


def _await_attempt(settings: Recipe, folder: RunFolder, start: Launch) -> Status | None:
    """Return the status once it names this launch, or None if told to stop first."""
    limit_s = settings.watchdog.startup_s
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        files.refresh(folder.path.parent)
        files.refresh(folder.path)
        if (status := patiently(folder.status, folder.path, urgent=True)).launch == start.name:
            return status
        if stopping.reason():
            deadline = min(deadline, time.monotonic() + STOP_PATIENCE_S)
        time.sleep(stacks.poll_interval_s(start.place.world_size) / 4)
    if stopping.reason():
        return None
    raise Problem(
        f"rank 0 did not start on {start.hosts[0]}, in {limit_s:g} s.\n"
        f"Either it is stuck, or {folder.path} is not on storage that the nodes share."
    )
