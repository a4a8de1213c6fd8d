"""The batch script, written and queued through submitit."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit

from hpc.errors import InputError, SettingError, suggest
from hpc.scheduler import slurm
from hpc.scheduler.layout import Layout
from hpc.settings.config import ClusterConfig, Recipe
from hpc.storage import files
from hpc.storage.runfolder import RUN_DIR_VARIABLE, RunFolder

DEFAULT_WARN_S = 120
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
FLAGS = (
    "contiguous", "exclusive", "get-user-env", "hold", "no-kill", "no-requeue", "overcommit",
    "oversubscribe", "reboot", "requeue", "spread-job", "use-min-nodes",
)  # fmt: skip
"""These sbatch options take no value. In a recipe, yes adds one and no leaves it out."""

OWN_KEYS = {
    **{name: f"cluster.{name}" for name in ("partition", "account", "qos", "constraint")},
    **{name: f"cluster.{name}" for name in ("nodes", "time")},
    **dict.fromkeys(("ntasks", "ntasks-per-node", "gpus"), "cluster.gpus_per_node"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "cluster.cpus_per_task"),
    **dict.fromkeys(("output", "error", "open-mode"), "run.dir"),
    "signal": "cluster.warn_s",
    "array": "--sweep",
    "wait": "--wait",
    "wrap": "run.command",
    "container-image": "container.image",
}
"""These sbatch options can't be set in `cluster.sbatch`. Each is given with the key to use."""

SRUN_FLAGS = ("exact", "exclusive", "label", "overcommit", "overlap", "no-kill")
_SRUN_OWN_KEYS = {
    **{name: OWN_KEYS[name] for name in ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task")},
    **{name: OWN_KEYS[name] for name in ("output", "error")},
    "container-image": "container.image",
}

_VARIABLES = {"time": ["TIMELIMIT"], "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]}
_VARIABLES |= {"output": ["OUTPUT", "ERROR"], "array": ["ARRAY_INX"]}

_STOP_AT_A_FAILED_LINE = (
    """trap '[[ $BASH_SOURCE != "$0" ]] || """
    """{ echo "error: cluster.setup failed at ${BASH_COMMAND%%[ =]*}, in line $LINENO of the """
    """batch script."; exit 2; }' ERR"""
)
"""This ends the job if a set-up line fails. `set -e` would also end it on a harmless failure inside
a file that a line sources. Only the line's first word is logged, since the rest may be a secret."""


class QueuedJob(str):
    """A job's id."""

    cluster: str | None = None
    """The cluster that took the job, if it was submitted with --clusters."""


class _Executor(submitit.SlurmExecutor):
    """A submitit executor that runs a shell command in place of a pickled function.

    submitit's own entry point would requeue the job at the first signal, before the ranks have
    saved.
    """

    @classmethod
    def affinity(cls) -> int:
        return 1  # A script can be written where there is no Slurm.

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, uid="")

    def queue(
        self, script: Path, options: Sequence[str], arguments: Sequence[str], env: Mapping[str, str]
    ) -> QueuedJob:
        sbatch, file = self._make_submission_command(script)
        output = slurm.call(sbatch, *options, file, *arguments, env=env)
        # A site's wrapper may print a banner first.
        said = re.findall(
            r"(?m)^(?:Submitted batch job )?(\d+)(?:(?: on cluster |;)(\S+))?$", output
        )
        job = QueuedJob(said[-1][0] if said else self._get_job_id_from_submission_command(output))
        job.cluster = said[-1][1] or None if said else None
        return job


def script(recipe: Recipe, layout: Layout, folders: Sequence[RunFolder]) -> str:
    """Return the batch script for one run, or for an array with a task for each folder."""
    cluster = recipe.cluster
    for folder in folders:
        if re.search(r"[\\\n]", str(folder.path)):
            raise InputError(f"run.dir is {folder.path}, but Slurm can't log to a path with a \\.")
    options = sbatch_options(recipe, layout)
    if len(folders) == 1:
        output = folders[0].job_log
        setup = [f"export {RUN_DIR_VARIABLE}={shlex.quote(str(folders[0].path))}"]
    else:
        output = folders[0].path.parent / "array.log"
        options["array"] = f"0-{len(folders) - 1}" + f"%{cluster.max_parallel}" * bool(
            cluster.max_parallel
        )
        setup = ["runs=(", *(f"    {shlex.quote(str(folder.path))}" for folder in folders), ")"]
        setup.append(f"export {RUN_DIR_VARIABLE}=${{runs[SLURM_ARRAY_TASK_ID]}}")
        setup.append(f'exec >>"${RUN_DIR_VARIABLE}/logs/job.log" 2>&1')
    options["output"] = str(output).replace("%", "%%")
    if cluster.setup:
        setup += [_STOP_AT_A_FAILED_LINE, *cluster.setup, "trap - ERR"]

    hpc = f"{shlex.quote(cluster.interpreter)} -P -m hpc"
    lines = [
        f"run=${RUN_DIR_VARIABLE} status=0",
        'export PYTHONPATH="$run/code${PYTHONPATH:+:$PYTHONPATH}" SLURM_EXPORT_ENV=ALL',
        "trap : TERM  # Outlive a preemption or a cancel, to record it.",
        f'{hpc} guard "$run" &',
        f"srun {shlex.join(as_words(_srun_options(cluster, layout)))} \\",
        f'    {hpc} run "$run" || status=$?',
    ]
    executor = _Executor(output.parent)
    executor.update_parameters(
        **dict.fromkeys(("job_name", "time", "wckey")),  # Leave submitit's defaults out.
        additional_parameters=options,
        stderr_to_stdout=True,
        use_srun=False,
        setup=setup,
        teardown=[f'{hpc} finish "$run" --exit-status "$status"'],
    )
    text = executor.script("\n".join(lines)) + "\n"
    # submitit always writes a signal. Some sites send it in place of a preemption's SIGTERM.
    return text if "signal" in options else re.sub(r"#SBATCH --signal=.*\n", "", text, count=1)


def as_words(options: Mapping[str, str | bool]) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]


def _srun_options(cluster: ClusterConfig, layout: Layout) -> dict[str, str | bool]:
    ours: dict[str, str | bool] = {
        "kill-on-bad-exit": True,
        "wait": "0",  # A site's WaitTime would kill the tasks that end last.
        "unbuffered": True,
        "ntasks-per-node": str(layout.tasks_per_node),
        # Slurm 22.05 and 23.02 don't hand this on from sbatch to srun.
        "cpus-per-task": str(cluster.cpus_per_task),
    }
    kept = {k: v for k, v in ours.items() if k not in cluster.omit or k == "ntasks-per-node"}
    return kept | extra_srun_options(cluster)


def extra_srun_options(cluster: ClusterConfig) -> dict[str, str | bool]:
    return _extra_options("srun", cluster.srun, SRUN_FLAGS, _SRUN_OWN_KEYS)


def sbatch_options(recipe: Recipe, layout: Layout) -> dict[str, str | bool]:
    cluster = recipe.cluster
    extra = _extra_options("sbatch", cluster.sbatch, FLAGS, OWN_KEYS)
    given = {
        "job-name": recipe.run.name,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "time": cluster.time,
        "nodes": cluster.nodes,
        "ntasks-per-node": layout.tasks_per_node,
        "cpus-per-task": cluster.cpus_per_task,
        "mem": None if cluster.mem_gb is None else f"{round(cluster.mem_gb * 1024)}M",
        # Some sites signal every process of a task. URG harms none that don't listen for it, and
        # USR2 would kill the process that mounts an unprivileged image.
        "signal": f"URG@{warn_s(cluster)}" if recipe.managed else None,
    }
    options: dict[str, str | bool] = {k: str(v) for k, v in given.items() if v not in (None, "")}
    if cluster.min_nodes < cluster.max_nodes and layout.tasks_per_node == 1:
        # With this option, Slurm 22.05 grants only the smallest number of nodes in a range.
        del options["ntasks-per-node"]
    if "mem" in options and (
        clash := [name for name in extra if name.startswith("mem-per-") or name == "mem"]
    ):
        raise SettingError(f"cluster.sbatch.{clash[0]}", "can't be set beside cluster.mem_gb.")
    if not _asks_for_gpus(extra, layout) and layout.gpus_per_node:
        options["gpus-per-node"] = str(layout.gpus_per_node)
    if not extra.keys() & {"requeue", "no-requeue"}:
        options["requeue" if recipe.managed else "no-requeue"] = True
    for name in cluster.omit:
        if name not in (*given, *extra, "gpus-per-node", "requeue", "no-requeue"):
            hint = suggest(name.lstrip("-"), [*given, "gpus-per-node", "requeue"])
            raise SettingError("cluster.omit", f"has {name}, which the job never asks for.{hint}")
    return {name: value for name, value in (options | extra).items() if name not in cluster.omit}


def warn_s(cluster: ClusterConfig) -> int:
    return cluster.warn_s or min(DEFAULT_WARN_S, max(1, (cluster.time_s or sys.maxsize) // 4))


def _extra_options(
    program: str, given: Mapping[str, str], flags: Sequence[str], own_keys: Mapping[str, str]
) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for written, text in given.items():
        key, name = f"cluster.{program}.{written}", written.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise SettingError(key, f"is not the long name of an {program} option.")
        if name in own_keys:
            raise SettingError(key, f"can't be set there. Use {own_keys[name]}.")
        wanted = (
            BOOLEANS.get(text.lower())
            if name in flags or text.lower() in ("true", "false")
            else None
        )
        if wanted is not False:
            options[name] = True if wanted or not text else text
        elif name == "requeue":
            options["no-requeue"] = True
    return options


def _asks_for_gpus(extra: Mapping[str, str | bool], layout: Layout) -> bool:
    """Return whether `cluster.sbatch` already asks for the GPUs, as some sites require.

    If it does, the number must match the run's tasks.
    """
    gres = re.search(r"(?:^|,)gpu(:[^,]*)?(?:,|$)", str(extra.get("gres", "")))
    requests = {"gres": gres and (gres[1] or "1")}
    requests |= {name: str(extra.get(name, "")) for name in ("gpus-per-node", "gpus-per-task")}
    for name, request in requests.items():
        if request:
            count = request.rpartition(":")[2]
            gpus = int(count) if count.isdigit() else 1
            gpus *= layout.tasks_per_node if name == "gpus-per-task" else 1
            if gpus != layout.gpus_per_node:
                raise SettingError(
                    f"cluster.sbatch.{name}",
                    f"asks for {gpus} GPUs a node, but the run has tasks for "
                    f"{layout.gpus_per_node}. Set cluster.gpus_per_node to match.",
                )
            return True
    return False


def sbatch_environment(text: str) -> dict[str, str]:
    """Return the environment to submit a script in.

    An SBATCH_ variable would override the script's own option, so those that clash are removed.
    """
    env = slurm.outside_any_job(os.environ)
    for option in re.findall(r"(?m)^#SBATCH --([\w-]+)", text):
        for name in _VARIABLES.get(option, [option.upper().replace("-", "_")]):
            env.pop(f"SBATCH_{name}", None)
    return env


def test(text: str) -> str | None:
    """Ask Slurm whether it would take a script, and return the partition that it would use.

    Raises SlurmError if not.
    """
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "job.sbatch"
        files.write_text(file, text, durable=False)
        done = slurm.run("sbatch", "--test-only", str(file), env=sbatch_environment(text))
    partition = re.search(r" in partition (\S+)", done.stderr)
    return partition[1] if partition else None


def queue(
    file: Path,
    options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
) -> QueuedJob:
    """Submit a script, and return the job's id."""
    environment = sbatch_environment(file.read_text(errors="replace")) | dict(env or {})
    try:
        return _Executor(file.parent).queue(file, options, arguments, environment)
    except slurm.SlurmError as error:
        if error.unanswered and (job := _already_queued(file)):
            return job
        raise


def _already_queued(file: Path) -> QueuedJob | None:
    """A busy controller may queue a job and still not answer sbatch in time."""
    with contextlib.suppress(slurm.SlurmError):
        listing = slurm.call_with_retries("squeue", "--noheader", "--all", "--me", "--format=%F %o")
        for id, _, script in (line.partition(" ") for line in listing.splitlines()):
            if script == str(file):
                return QueuedJob(id)
    return None
