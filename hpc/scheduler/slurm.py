"""Calling Slurm's client programs. Nothing here needs Slurm's accounting."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hpc.errors import InputError, Problem
from hpc.settings.config import ClusterConfig
from hpc.storage.files import read_or_empty

ANSWER_S = 60
BUSY_S, AWAY_S = 12, 1800
"""How long any request waits for the controller, and how long one that a run depends on does."""

COMMENT_START = "simclr-hpc: "
"""A job whose run folder can't be written leaves its last words in its comment, after this."""

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
FINAL_STATES = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY", "LAUNCH_FAILED", "REVOKED"),
)
"""In any other state a job may still run, including the states that later versions add."""

_T = TypeVar("_T")
_NOT_LOCALLY = "To train on this machine instead, pass cluster.launcher=local."


class SlurmError(Problem):
    """A client program failed, or did not answer."""

    @property
    def unanswered(self) -> bool:
        """Whether the controller was busy or away. It may still have done what was asked."""
        signs = r"timed out|Unable to contact|no answer|Zero Bytes|temporarily|RPC rate|backoff"
        signs += r"|[Cc]onnect.* (refused|failure)"
        return bool(re.search(signs, str(self)))


def call(*command: str, env: Mapping[str, str] | None = None) -> str:
    """Run a client program and return its output."""
    return run(*command, env=env).stdout


def run(*command: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    # Such variables reshape or filter the output that is parsed here.
    env = {
        name: value
        for name, value in (env or os.environ).items()
        if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=ANSWER_S,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {ANSWER_S} s.") from None
    if done.returncode != 0:
        said = re.sub(r"(?m)^\w+: (error|fatal): ", "", done.stderr or done.stdout)
        raise SlurmError("; ".join(said.strip().splitlines()))
    return done


def call_with_retries(*command: str) -> str:
    """Like `call`, but retry while the controller is too busy, as it is during many preemptions."""
    return outlasting(lambda: call(*command), BUSY_S)


def outlasting(action: Callable[[], _T], limit_s: float = AWAY_S) -> _T:
    """Repeat an action for as long as the controller does not answer."""
    deadline = time.monotonic() + limit_s
    pause_s = 1
    while True:
        try:
            return action()
        except SlurmError as error:
            if not error.unanswered or time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 8)


def version() -> tuple[int, ...]:
    """Return the clients' version, such as (24, 11, 5). The controller's is never older."""
    return tuple(map(int, re.findall(r"\d+", call("scontrol", "--version"))))


def is_wanted(cluster: ClusterConfig) -> bool:
    return cluster.launcher == "slurm" or (cluster.launcher == "auto" and is_configured())


def is_configured() -> bool:
    """Whether this machine belongs to a cluster, whether or not its controller answers."""
    if any(os.environ.get(name) for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID")):
        return True
    if any(Path(file).exists() for file in CONFIG_FILES):
        return True
    if not shutil.which("sbatch"):
        return False
    try:
        call("scontrol", "ping")
    except SlurmError as error:
        return "Could not establish a configuration source" not in str(error)
    return True


def check_controller() -> None:
    config = os.environ.get("SLURM_CONF")
    if config and not Path(config).is_file():  # The clients would retry for a minute.
        raise InputError(f"SLURM_CONF is {config}, which does not exist.\n{_NOT_LOCALLY}")
    if not shutil.which("sbatch"):
        raise InputError(f"sbatch is not on PATH. Is there a Slurm module to load?\n{_NOT_LOCALLY}")
    try:
        answer = call("scontrol", "ping")
    except SlurmError as error:
        answer = str(error)
    if not re.search(r"\bUP\b", answer):
        said = answer.strip().partition("\n")[0].partition("; *")[0]
        raise Problem(f"Slurm's controller does not answer: {said}\n{_NOT_LOCALLY}")


def job_id(env: Mapping[str, str]) -> str | None:
    """Return the id of the job that `env` is in. A task of an array goes by "123_4"."""
    if "SLURM_ARRAY_TASK_ID" in env:  # One task's SLURM_JOB_ID stands for the whole array.
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


@dataclass(frozen=True)
class Job:
    state: str
    reason: str
    comment: str = ""

    @property
    def alive(self) -> bool:
        return self.state not in FINAL_STATES


def on_cluster(name: str | None) -> list[str]:
    """Return the options that send a command to a job's cluster.

    --clusters needs the accounting database, so it is passed only for another cluster than ours.
    """
    here = name is None or ("SLURM_CLUSTERS" not in os.environ and name == _own_cluster())
    return [] if here else [f"--clusters={name}"]


@functools.cache
def _own_cluster() -> str | None:
    names = [os.environ["SLURM_CONF"]] if "SLURM_CONF" in os.environ else CONFIG_FILES
    pattern = r"(?mi)^ClusterName *= *([^\s#]+)"
    found = re.search(pattern, "\n".join(read_or_empty(Path(name)) for name in names))
    found = found or re.search(pattern, call("scontrol", "show", "config"))
    return found[1].lower() if found else None


def job(id: str, cluster: str | None = None) -> Job | None:
    """Return a job's state, or None once Slurm has forgotten it: minutes after its end."""
    if (id, cluster) in _answers:
        if isinstance(answer := _answers[id, cluster], SlurmError):
            raise answer
        return answer
    lines = _queue(id, *on_cluster(cluster), "--states=all", "--format=%T|%r|%k")
    return Job(*lines[0].split("|", 2)) if lines else None


_answers: dict[tuple[str, str | None], Job | SlurmError | None] = {}


@contextlib.contextmanager
def asked_at_once(jobs: Sequence[tuple[str, str | None]]) -> Iterator[None]:
    """Within the block, `job` answers for these ids and clusters from one query to each cluster."""
    for cluster in {cluster for _, cluster in jobs}:
        ids = [id for id, own in jobs if own == cluster]
        arrays = ",".join(sorted({id.partition("_")[0] for id in ids}))
        try:
            lines = _queue(
                arrays, *on_cluster(cluster), "--states=all", "--array", "--format=%i|%T|%r|%k"
            )
            rows = (line.split("|", 3) for line in lines)
            found = {row[0]: Job(*row[1:]) for row in rows if len(row) == 4}
            _answers.update({(id, cluster): found.get(id) for id in ids})
        except SlurmError as error:
            _answers.update({(id, cluster): error for id in ids})
    try:
        yield
    finally:
        _answers.clear()


def step_is_alive(id: str, step: str, cluster: str | None = None) -> bool:
    steps = _queue(id, *on_cluster(cluster), "--steps", "--format=%i")
    return any(line.endswith(f".{step}") for line in steps)


def _queue(id: str, *options: str) -> list[str]:
    try:
        lines = call("squeue", "--noheader", "--all", f"--jobs={id}", *options).splitlines()
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    return [line for line in lines if not line.startswith("CLUSTER: ")]


def job_fields(id: str, cluster: str | None = None) -> dict[str, str]:
    """Return what `scontrol show job` says. A value with spaces in it is cut at the first."""
    options = ["--all", "--oneliner", *on_cluster(cluster)]
    line = call_with_retries("scontrol", *options, "show", "job", id)
    return dict(reversed(re.findall(r"(\S+?)=(\S*)", line)))


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without a surrounding job's variables, which would affect a new job's srun."""
    inherited: tuple[str, ...] = ("SIMCLR_HPC_TASK_", "SIMCLR_HPC_FOLLOW_UP", "SIMCLR_HPC_STOP")
    if "SLURM_JOB_ID" in env:
        inherited += ("SLURM_", "SLURMD_", "SRUN_", "PMI", "MASTER_", "CUDA_VISIBLE_DEVICES")
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return {k: v for k, v in env.items() if k in kept or not k.startswith(inherited)}
