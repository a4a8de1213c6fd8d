"""Finding a process's rank from the environment, and choosing its GPU and its number of threads."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hpc.errors import InputError
from hpc.scheduler.layout import visible_gpus


@dataclass(frozen=True, kw_only=True)
class Place:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    tasks_on_node: int = 1

    def variables(self) -> dict[str, str]:
        """Return the variables that torchrun would set."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.tasks_on_node),
        }


def standard_place(env: Mapping[str, str]) -> Place | None:
    """Read the variables of torchrun and launchers like it."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    if not any(name in env for name in names):
        return None
    for name in names:
        if not env.get(name, "").isdigit():
            found = f'is "{env[name]}"' if name in env else "is not set"
            raise InputError(f"{name} {found}. Set all of {', '.join(names)} to numbers, or none.")
    rank, world_size, local_rank = (int(env[name]) for name in names)
    if rank >= world_size:
        raise InputError(f"RANK is {rank}, but WORLD_SIZE is {world_size}. Ranks count from 0.")
    tasks = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
    return Place(rank=rank, world_size=world_size, local_rank=local_rank, tasks_on_node=tasks)


def slurm_place(env: Mapping[str, str]) -> Place | None:
    """Read the variables of a task that srun started."""
    if "SLURM_STEP_NUM_TASKS" not in env:
        return None
    return Place(
        rank=int(env["SLURM_PROCID"]),
        world_size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        tasks_on_node=tasks_per_node(env)[int(env["SLURM_NODEID"])],
    )


def tasks_per_node(env: Mapping[str, str]) -> list[int]:
    """Read Slurm's "4(x2),3" as [4, 4, 3]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]


def given_gpus(env: Mapping[str, str]) -> list[str] | None:
    """Return the GPUs that this task was given, or None if nothing says."""
    # With --gpu-bind=none Slurm leaves the first unset, and the node may hold other jobs' GPUs.
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"):
        if name in env:
            return visible_gpus(env[name])
    return None


@dataclass(frozen=True)
class Binding:
    visible: tuple[str, ...]
    """The entries that CUDA_VISIBLE_DEVICES must have."""

    ordinal: int
    """The device's number among them, for torch, DALI and NCCL alike."""


def choose_gpu(place: Place, env: Mapping[str, str], devices_on_node: int) -> Binding:
    """Choose a rank's GPU. `devices_on_node` is how many CUDA sees when nothing hides any."""
    visible = given_gpus(env)
    fenced = "CUDA_VISIBLE_DEVICES" not in env and len(visible or ()) >= devices_on_node
    if visible is None or fenced:  # Inside a device cgroup, Slurm's node-wide ids don't apply.
        visible = [str(index) for index in range(devices_on_node)]
    shown = ",".join(visible) or "none"
    if len(set(visible)) < len(visible):
        raise InputError(f"CUDA_VISIBLE_DEVICES is {shown}, and CUDA refuses a repeated entry.")
    # Each task was given its own GPU. The handshake checks that no two have the same.
    if len(visible) == 1:
        return Binding((visible[0],), 0)
    if len(visible) < place.tasks_on_node:
        raise InputError(
            f"this node has {place.tasks_on_node} tasks but {len(visible)} GPUs ({shown}). "
            "Start one task for each GPU."
        )
    mine = visible[place.local_rank]
    if mine.startswith("MIG-"):  # A process can use only the first instance that it sees.
        return Binding((mine,), 0)
    return Binding(tuple(visible), place.local_rank)


def variables_for_users_program(place: Place, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make device number LOCAL_RANK this task's GPU.

    Some sites show each task only its own GPU. Each task then looks like a node with one GPU.
    """
    on_node = int(env.get("SLURM_GPUS_ON_NODE", 0))
    if env.get("CUDA_VISIBLE_DEVICES") and given_gpus(env):
        visible = choose_gpu(place, env, 0).visible
        if len(visible) == 1 and (on_node >= place.tasks_on_node or visible[0].startswith("MIG-")):
            return {"CUDA_VISIBLE_DEVICES": visible[0], "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    check_local_rank_is_the_device(place, env)
    return {}


def check_local_rank_is_the_device(place: Place, env: Mapping[str, str]) -> None:
    """A user's own script takes device number LOCAL_RANK, so that must be its GPU."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        if "SLURM_STEP_GPUS" not in env:
            return
    elif not given_gpus(env) or choose_gpu(place, env, 0).ordinal == place.local_rank:
        return
    raise InputError(
        f"run.command uses GPU number LOCAL_RANK ({place.local_rank}), but CUDA_VISIBLE_DEVICES "
        f"is {env.get('CUDA_VISIBLE_DEVICES', 'unset')}.\n"
        "Ask for one GPU for each task with --gpus-per-node, and not --gpu-bind=none."
    )


def cpu_share(mine: Collection[int], on_machine: Sequence[Collection[int]], limit: float) -> int:
    """Return how many threads a rank should run, where ranks that share a CPU split it.

    `on_machine` holds the CPU set of every rank on the machine, this one included.
    """
    users = Counter(cpu for cpus in on_machine for cpu in cpus)
    return max(1, int(min(sum(1 / users[cpu] for cpu in mine), limit) + 1e-9))
