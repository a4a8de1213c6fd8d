"""How this task was started, by srun, by the local launcher or by hand, and for which run."""

import argparse
import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from submitit.slurm.slurm import _parse_node_list

from hpc.errors import InputError
from hpc.node import container
from hpc.scheduler import ranks, slurm
from hpc.scheduler.ranks import Place
from hpc.settings import recipe
from hpc.settings.config import OWN_COMMAND, Recipe
from hpc.state import lifecycle
from hpc.state.ownership import Owner
from hpc.storage.patience import patiently
from hpc.storage.runfolder import RUN_DIR_VARIABLE, RunFolder

LOCAL_VARIABLE = "SIMCLR_HPC_TASK_LAUNCH"
"""The local launcher sets this to a name that is unique to this start of the ranks."""

ATTEMPT_VARIABLE = "SIMCLR_HPC_TASK_ATTEMPT"
"""The supervisor sets this to the attempt's folder."""

FOLLOW_UP_VARIABLE = "SIMCLR_HPC_FOLLOW_UP"
"""Where Slurm refuses a requeue, a follow-up job is submitted with this set to the run folder."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    place: Place
    name: str
    """Identifies this start of the ranks. All of them have the same name."""

    owner: Owner | None
    """The job or process that is to own the run folder. It is None if the local launcher owns it.
    """

    hosts: list[str]
    """Each rank's host, as far as that is known before it arrives."""

    @property
    def job_id(self) -> str | None:
        return self.owner.job_id if self.owner else None


def host_name(env: Mapping[str, str]) -> str:
    """Under Slurm, the name that Slurm knows this machine by."""
    return env.get("SLURMD_NODENAME") or socket.gethostname()


def hosts_of_ranks(env: Mapping[str, str], world_size: int) -> list[str]:
    """Return each rank's host. srun fills the nodes in order, and other launchers don't say."""
    if LOCAL_VARIABLE in env or world_size == 1:
        return [host_name(env)] * world_size
    if env.get("SLURM_STEP_NUM_TASKS") != str(world_size):
        return ["an unknown host"] * world_size
    nodes = _parse_node_list(env["SLURM_STEP_NODELIST"])
    counts = ranks.tasks_per_node(env)
    return [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]


def gpus(env: Mapping[str, str]) -> int:
    """Return the GPUs that a job holds and pays for, whether or not it trains on them."""
    if LOCAL_VARIABLE in env or "SLURM_JOB_ID" not in env:
        return len([*filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))])
    per_task = int(env.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]) * int(
        env.get("SLURM_NTASKS", 1)
    )
    return per_task or int(env.get("SLURM_GPUS_ON_NODE", 0)) * int(
        env.get("SLURM_JOB_NUM_NODES", 1)
    )


def never_arrived(absent: list[int], hosts: list[str], waited_s: float) -> str:
    named = ", ".join(f"{rank} ({hosts[rank]})" for rank in absent[:8])
    more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
    return (
        f"rank{'s' * (len(absent) > 1)} {named}{more} never arrived within {waited_s:g} s.\n"
        "See their logs. If they were only slow to start, raise watchdog.startup_s."
    )


def from_environment(env: Mapping[str, str]) -> Launch:
    if LOCAL_VARIABLE in env:
        place = ranks.standard_place(env) or Place()
        hosts = hosts_of_ranks(env, place.world_size)
        return Launch(place=place, name=env[LOCAL_VARIABLE], owner=None, hosts=hosts)

    step = ranks.slurm_place(env)
    if step is None and int(env.get("SLURM_NTASKS", env.get("WORLD_SIZE", 1))) > 1:
        raise InputError(
            "hpc run is one task of a job: start it with srun.\n"
            "Under torchrun or a launcher like it, use hpc train."
        )
    place = step or Place()
    batch = env.get("ENVIRONMENT") == "BATCH"
    owner = Owner.this_process()
    # A one-task step may be a shell, which outlives the run.
    if "SLURM_JOB_ID" in env and (batch or place.world_size > 1):
        cluster, step_id = env.get("SLURM_CLUSTER_NAME"), env.get("SLURM_STEP_ID")
        owner = Owner(job_id=slurm.job_id(env), cluster=cluster, step=step_id, batch=batch)
    parts = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")
    name = ".".join(env.get(part, "0") for part in parts)
    return Launch(
        place=place,
        name=name if place.world_size > 1 else f"{name}.{secrets.token_hex(4)}",
        owner=owner,
        hosts=hosts_of_ranks(env, place.world_size),
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe.add_arguments(parser)
    parser.add_argument(
        "--evaluate", action="store_true", help="score the run folder RECIPE instead of training"
    )


def locate(args: argparse.Namespace, *, begun: bool) -> tuple[Recipe, RunFolder]:
    """Return the recipe and its folder. Every task of a job finds the same.

    Once the job has `begun` a run, the recipe's file is not read again: it may have been edited.
    """
    known = os.environ.get(FOLLOW_UP_VARIABLE)
    if args.recipe == os.environ.get(RUN_DIR_VARIABLE):  # It was there when it was submitted.
        patiently(RunFolder(Path(args.recipe)).config.stat, f"the run folder {args.recipe}")
    if not known and begun and _pointer(args).exists():
        known = str(_pointer(args).readlink())
    if known and not args.evaluate:
        return recipe.load(known), RunFolder(Path(known))
    run = RunFolder.existing(Path(args.recipe)).path if args.evaluate else None
    settings = recipe.load(args.recipe, args.overrides)
    unique = _unique_name(args)

    if run:
        path = run / "logs" / lifecycle.folder_name("evaluate", unique or secrets.token_hex(4))
        settings = side_job(settings, "evaluate", str(run), *args.overrides, shown=[run])
    elif settings.run.dir:
        path = settings.run.dir
    elif unique:
        path = lifecycle.RUNS / lifecycle.folder_name(settings.run.name, unique)
    else:
        path = lifecycle.unused_folder(settings.run.name, reserve=False)
    return settings.in_folder(path), RunFolder(path.absolute())


def remember(args: argparse.Namespace, folder: RunFolder) -> None:
    """Leave a symlink to the run folder, by which `locate` finds it after a requeue."""
    forget(args)
    with contextlib.suppress(OSError):
        _pointer(args).symlink_to(folder.path)


def forget(args: argparse.Namespace) -> None:
    with contextlib.suppress(OSError):
        _pointer(args).unlink()


def _pointer(args: argparse.Namespace) -> Path:
    return Path(f".simclr-hpc-{_unique_name(args)}")


def _unique_name(args: argparse.Namespace) -> str | None:
    job = slurm.job_id(os.environ)
    words = os.fsencode("\0".join([args.recipe, *args.overrides]))
    return f"{job}-{hashlib.sha256(words).hexdigest()[:6]}" if job else None


def side_job(settings: Recipe, *arguments: str, shown: Iterable[Path] = ()) -> Recipe:
    """Return a recipe that runs another of our commands, on the same ranks in the same image."""
    run = replace(settings.run, command=(OWN_COMMAND, *arguments), managed=False)  # type: ignore[arg-type]
    code = tuple(path for path in run.code if path.exists())  # The run's snapshot has the rest.
    shown = [path for each in shown for path in (each, *container.link_targets(each))]
    binds = (*settings.container.binds, *dict.fromkeys(shown if settings.container.image else ()))
    container_config = replace(settings.container, binds=binds)
    return replace(settings, run=replace(run, code=code), container=container_config)
