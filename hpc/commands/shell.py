"""`hpc shell`: an interactive shell in a job's container and environment."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from hpc import catalog
from hpc.errors import InputError
from hpc.node import container
from hpc.scheduler import batch_script, layout, partitions, slurm
from hpc.settings import recipe
from hpc.settings.config import Recipe
from hpc.state import live_status, ownership
from hpc.storage.runfolder import RunFolder
from hpc.tasks import program

_BATCH_ONLY = ("signal", "requeue", "no-requeue", "hold", "nodes", "ntasks-per-node")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", metavar="RECIPE [key=value ...]", nargs="*", help="as for submit")
    parser.add_argument("--attach", metavar="RUN", type=Path, help="join this run's running job")
    parser.add_argument("--node", help="with --attach, the node to join (default: rank 0's)")
    parser.add_argument("--here", action="store_true", help="on this machine, with no srun")


def main(args: argparse.Namespace) -> int:
    if args.attach:
        words = [str(RunFolder.existing(args.attach).path), *args.words]
    else:
        words = recipe.named_or_default(args.words)
    settings = recipe.load(words[0], words[1:])
    container.check(settings.container)
    settings = container.with_local_image(settings)

    if args.here:
        _enter(settings)
    if args.attach:
        folder = RunFolder.existing(args.attach)
        status, _ = live_status.read(folder)
        if status.state != "running":
            raise InputError(f"{args.attach} is {status.state}, so there is no job to join.")
        if status.job_id is None:
            _enter(settings)
        first = next((rank["host"] for rank in live_status.ranks(folder, status)), None)
        # --overlap: the run's own step holds all the CPUs and GPUs.
        owner = ownership.current(folder)
        cluster = owner.cluster if owner else None
        options = [f"--jobid={slurm.job_fields(status.job_id, cluster)['JobId']}", "--overlap"]
        options += slurm.on_cluster(cluster)
        options += [f"--nodelist={args.node or first}"] if args.node or first else []
        _srun(settings, options, words, slurm.outside_any_job(os.environ))
    if not slurm.is_wanted(settings.cluster):
        _enter(settings)
    slurm.check_controller()
    if "SLURM_JOB_ID" in os.environ:  # inside salloc
        _srun(settings, ["--overlap"], words, dict(os.environ))
    options = one_node_options(settings)
    try:
        slurm.call("srun", "--test-only", *options, "true")
    except slurm.SlurmError as error:
        if not error.unanswered:
            ranks = layout.of(settings, on_slurm=True)
            raise InputError(partitions.refusal(error, settings.cluster, ranks)) from None
    _srun(settings, options, words, dict(os.environ))


def one_node_options(settings: Recipe) -> list[str]:
    """Ask for what one node of the job would have, all for a single task."""
    ranks = layout.of(settings, on_slurm=True)
    options = batch_script.sbatch_options(settings, ranks)
    if "cpus-per-task" in options:
        options["cpus-per-task"] = str(settings.cluster.cpus_per_task * ranks.tasks_per_node)
    if "gpus-per-task" in options:
        options["gpus-per-task"] = str(ranks.gpus_per_node)
    options |= batch_script.extra_srun_options(settings.cluster)
    return batch_script.as_words({k: v for k, v in options.items() if k not in _BATCH_ONLY})


def _srun(settings: Recipe, options: list[str], words: list[str], env: dict[str, str]) -> NoReturn:
    """Run the set-up lines on a node, and then this command again with --here."""
    cluster = settings.cluster
    if cluster.python:  # That Python may not have this package installed.
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(catalog.ROOT), env.get("PYTHONPATH")])
        )
    again = [cluster.interpreter, "-P", "-m", "hpc", "shell", "--here", *words]
    back = f"cd {shlex.quote(str(Path.cwd()))}"  # The arguments may hold relative paths.
    lines = "\n".join([*cluster.setup, back, f"exec {shlex.join(again)}"])
    terminal = ["--pty"] if sys.stdin.isatty() else []
    command = ["srun", "--nodes=1", "--ntasks=1", *options, *terminal, "bash", "-c", lines]
    os.execvpe(command[0], command, env)


def _enter(settings: Recipe) -> NoReturn:
    folder = RunFolder(settings.run.dir) if settings.run.dir else None
    code = folder.code if folder and folder.code.exists() else catalog.ROOT
    own = {"PS1": r"(simclr-hpc) \h:\w\$ "}
    if not settings.container.image:
        own["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    elif code.name.endswith("-packages"):  # The host's torch is there too, and must stay out.
        code = Path(tempfile.mkdtemp(prefix="simclr-hpc-"))
        for package in catalog.PACKAGES:
            (code / package).symlink_to(catalog.ROOT / package)
    shown = [
        *(catalog.ROOT / package for package in catalog.PACKAGES),
        *([folder.path] if folder else []),
    ]
    # Skip ~/.bashrc, which would bring the host's environment back.
    ready = program.wrap(settings, ["bash", "--norc"], own, [code], shown=shown, master=None)
    os.execvpe(ready.command[0], ready.command, ready.env)
