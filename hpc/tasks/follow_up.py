"""Where Slurm refuses a requeue, a follow-up job takes the run on, with the same resources."""

import logging
import os
import re
from collections.abc import Mapping, Sequence

from hpc.scheduler import batch_script, slurm
from hpc.state import lifecycle
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from hpc.tasks import launch

log = logging.getLogger(__name__)

_SAME_JOB = {
    "Partition": "partition", "Account": "account", "QOS": "qos", "TimeLimit": "time",
    "CPUs/Task": "cpus-per-task", "Features": "constraint", "ExcNodeList": "exclude",
    "MinMemoryNode": "mem", "MinMemoryCPU": "mem-per-cpu", "Reservation": "reservation",
    "Licenses": "licenses", "Network": "network",
}  # fmt: skip
"""These map scontrol's field names to sbatch options. A follow-up job needs them, because a
hand-written script may have been given them on sbatch's command line."""

_SAME_GPUS = {
    "TresPerJob": "gpus", "TresPerTask": "gpus-per-task", "CpusPerTres": "cpus-per-gpu",
    "MemPerTres": "mem-per-gpu",
}  # fmt: skip


def submit(
    folder: RunFolder, job_id: str, job: Mapping[str, str], exclude: str | None,
    omit: Sequence[str], max_parallel: int | None = None,
) -> None:  # fmt: skip
    """Submit the same script again, to start when this job has ended."""
    script = folder.logs / f"job-{job_id}.sbatch"
    text = slurm.call_with_retries("scontrol", "write", "batch_script", job_id, "-")
    files.write_text(script, text, private=True)
    options = [f"--dependency=afterany:{job_id}", f"--chdir={os.environ['SLURM_SUBMIT_DIR']}"]
    if not (folder.script.exists() and folder.script.read_text() == text):
        same = same_request(job, os.environ)
        options += batch_script.as_words({k: v for k, v in same.items() if k not in omit})
    if exclude:
        options.append(f"--exclude={exclude}")
    task = job_id.partition("_")[2]
    if task:
        options.append(f"--array={task}")
    if task and max_parallel:
        # It is outside its array's limit. So it waits for the whole array, and then in one of so
        # many queues: Slurm runs only one job of a name at a time.
        array, name = (
            job_id.partition("_")[0],
            f"{folder.path.parent.name}-{int(task) % max_parallel}",
        )
        options += [f"--dependency=afterany:{array},singleton", f"--job-name={name}"]
    env = {launch.FOLLOW_UP_VARIABLE: str(folder.path)}
    new = batch_script.queue(script, options, env, arguments=[str(folder.path)])
    cluster = new.cluster or os.environ.get("SLURM_CLUSTER_NAME")
    lifecycle.record_job(folder, f"{new}_{task}" if task else new, cluster)
    log.info(f"Submitted job {new}.")


def same_request(job: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str | bool]:
    """Return the sbatch options that ask for what a job has, from its fields and its variables."""
    given: dict[str, str | bool | None] = {name: job.get(key) for key, name in _SAME_JOB.items()}
    given |= {
        "job-name": env.get("SLURM_JOB_NAME"),
        "nodes": env.get("SLURM_JOB_NUM_NODES"),
        "ntasks-per-node": env.get("SLURM_NTASKS_PER_NODE"),
        "gpus-per-node": env.get("SLURM_GPUS_PER_NODE"),
        "exclusive": job.get("OverSubscribe") == "NO",
        "no-requeue": job.get("Requeue") == "0",
    }
    if not given["ntasks-per-node"] and "SLURM_NTASKS" in env:
        given["ntasks"] = env["SLURM_NTASKS"]
    # Slurm writes "gres:gpu:2", "gres/gpu:2" or "gres/gpu=2", according to its version.
    if not given["gpus-per-node"]:
        given["gres"] = re.sub(r"gres[:/]", "", job.get("TresPerNode", "")).replace("=", ":")
    for key, name in _SAME_GPUS.items():
        if gpus := re.search(r"gpu[:=]([^,]+)", job.get(key, "")):
            given[name] = gpus[1].replace("=", ":")
    if given.get("cpus-per-gpu"):
        del given["cpus-per-task"]
    if given.get("mem-per-gpu"):
        del given["mem"]
    return {
        name: value for name, value in given.items() if value and value not in ("(null)", "N/A")
    }
