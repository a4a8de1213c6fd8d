"""The batch script, written and queued through submitit."""

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit

from hpc.errors import InputError, SettingError
from hpc.scheduler import slurm
from hpc.scheduler.layout import Layout
from hpc.settings.config import ClusterConfig, Recipe
from hpc.settings.schema import BOOLEANS
from hpc.storage import files
from hpc.storage.runfolder import RUN_DIR_VARIABLE, RunFolder

DEFAULT_WARN_S = 120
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
}
"""These sbatch options can't be set in `cluster.sbatch`. Each is given with the key to use."""

_VARIABLES = {"time": ["TIMELIMIT"], "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]}
_VARIABLES |= {"output": ["OUTPUT", "ERROR"], "array": ["ARRAY_INX"]}

_STOP_AT_A_FAILED_LINE = (
    """trap '[[ $BASH_SOURCE != "$0" ]] || """
    """{ echo "error: cluster.setup failed at: $BASH_COMMAND"; exit 2; }' ERR"""
)
"""This ends the job if a set-up line fails. `set -e` would also end it on a harmless failure inside
a file that a line sources."""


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
    ) -> str:
        sbatch, file = self._make_submission_command(script)
        output = slurm.call(sbatch, *options, file, *arguments, env=env)
        return self._get_job_id_from_submission_command(output)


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
        options["array"] = f"0-{len(folders) - 1}"
        setup = ["runs=(", *(f"    {shlex.quote(str(folder.path))}" for folder in folders), ")"]
        setup.append(f"export {RUN_DIR_VARIABLE}=${{runs[SLURM_ARRAY_TASK_ID]}}")
        setup.append(f'exec >>"${RUN_DIR_VARIABLE}/logs/job.log" 2>&1')
    options["output"] = str(output).replace("%", "%%")
    if cluster.setup:
        setup += [_STOP_AT_A_FAILED_LINE, *cluster.setup, "trap - ERR"]

    hpc = f"{shlex.quote(cluster.interpreter)} -P -m hpc"
    # Slurm 22.05 and 23.02 don't hand sbatch's --cpus-per-task on to srun.
    tasks = f"--ntasks-per-node={layout.tasks_per_node} --cpus-per-task={cluster.cpus_per_task}"
    lines = [
        f"run=${RUN_DIR_VARIABLE} status=0",
        'export PYTHONPATH="$run/code${PYTHONPATH:+:$PYTHONPATH}" SLURM_EXPORT_ENV=ALL',
        "trap : TERM  # Outlive a preemption or a cancel, to record it.",
        f"srun --kill-on-bad-exit --unbuffered {tasks} \\",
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
    return executor.script("\n".join(lines)) + "\n"


def sbatch_options(recipe: Recipe, layout: Layout) -> dict[str, str | bool]:
    cluster = recipe.cluster
    extra = _extra_options(cluster)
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
        # submitit always writes a signal. To a program that expects none, CONT does no harm.
        "signal": f"USR2@{warn_s(cluster)}" if recipe.managed else "CONT@1",
    }
    options: dict[str, str | bool] = {k: str(v) for k, v in given.items() if v not in (None, "")}
    if cluster.min_nodes < cluster.max_nodes and layout.tasks_per_node == 1:
        # With this option, Slurm 22.05 grants only the smallest number of nodes in a range.
        del options["ntasks-per-node"]
    if "mem" in options and (
        clash := [name for name in extra if name.startswith("mem-per-") or name == "mem"]
    ):
        raise SettingError(f"cluster.sbatch.{clash[0]}", "can't be set beside cluster.mem_gb.")
    if not _asks_for_gpus(extra, recipe, layout) and layout.gpus_per_node:
        options["gpus-per-node"] = str(layout.gpus_per_node)
    if not extra.keys() & {"requeue", "no-requeue"}:
        options["requeue" if recipe.managed else "no-requeue"] = True
    return options | extra


def warn_s(cluster: ClusterConfig) -> int:
    return cluster.warn_s or min(DEFAULT_WARN_S, max(1, (cluster.time_s or sys.maxsize) // 4))


def _extra_options(cluster: ClusterConfig) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for written, text in cluster.sbatch.items():
        key, name = f"cluster.sbatch.{written}", written.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise SettingError(key, "is not the long name of an sbatch option.")
        if name in OWN_KEYS:
            raise SettingError(key, f"can't be set there. Use {OWN_KEYS[name]}.")
        wanted = BOOLEANS.get(text.lower()) if name in FLAGS else None
        if wanted is not False:
            options[name] = True if wanted or not text else text
        elif name == "requeue":
            options["no-requeue"] = True
    return options


def _asks_for_gpus(extra: Mapping[str, str | bool], recipe: Recipe, layout: Layout) -> bool:
    """Return whether `cluster.sbatch` already asks for the GPUs, as some sites require.

    If it does, the number must match the run's tasks.
    """
    for name in ("gpus-per-task", "gpu-bind", "tres-per-task", "ntasks-per-gpu"):
        if name in extra and not recipe.runs_own_code and layout.tasks_per_node > 1:
            raise SettingError(
                f"cluster.sbatch.{name}",
                "hides GPUs from a task, so run.command's GPU would not be number LOCAL_RANK.",
            )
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


def test(text: str) -> None:
    """Ask Slurm whether it would take a script. Raises SlurmError if not."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "job.sbatch"
        files.write_text(file, text, durable=False)
        slurm.call("sbatch", "--test-only", str(file), env=sbatch_environment(text))


def queue(
    file: Path,
    options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    arguments: Sequence[str] = (),
) -> str:
    """Submit a script, and return the job's id."""
    environment = sbatch_environment(file.read_text(errors="replace")) | dict(env or {})
    return _Executor(file.parent).queue(file, options, arguments, environment)
