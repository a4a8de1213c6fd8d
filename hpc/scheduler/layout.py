"""How many ranks a run has, where, and on how many GPUs."""

import os
import subprocess
from dataclasses import dataclass

from hpc.errors import InputError
from hpc.settings.config import Recipe

LOCAL_CPU_RANKS = 2


@dataclass(frozen=True, kw_only=True)
class Layout:
    nodes: int
    """If the recipe gives a range of nodes, this is its upper end."""

    tasks_per_node: int
    gpus_per_node: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.tasks_per_node


def of(recipe: Recipe, *, on_slurm: bool) -> Layout:
    if on_slurm:
        return _on_slurm(recipe)
    return on_this_machine(recipe, 0 if recipe.device == "cpu" else len(local_gpus()))


def _on_slurm(recipe: Recipe) -> Layout:
    gpus = _gpus_per_node(recipe, unless_set=1)
    tasks = gpus or recipe.cluster.tasks_per_node or 1
    return Layout(nodes=recipe.cluster.max_nodes, tasks_per_node=tasks, gpus_per_node=gpus)


def on_this_machine(recipe: Recipe, gpus_here: int) -> Layout:
    cluster = recipe.cluster
    if cluster.min_nodes > 1:
        why = "cluster.launcher is local" if cluster.launcher == "local" else "Slurm is not set up"
        raise InputError(
            f"cluster.nodes is {cluster.nodes}, but {why} here.\n"
            "Submit from a login node, or pass cluster.nodes=1."
        )
    if recipe.device == "cpu":
        tasks = cluster.gpus_per_node or cluster.tasks_per_node or LOCAL_CPU_RANKS
        return Layout(nodes=1, tasks_per_node=tasks, gpus_per_node=0)
    gpus = _gpus_per_node(recipe, unless_set=max(gpus_here, recipe.device == "cuda"))
    if gpus > gpus_here:
        key = "cluster.gpus_per_node" if cluster.gpus_per_node else "train.device"
        raise InputError(
            f"{key} asks for {gpus} GPU{'s' * (gpus > 1)}, but this machine has "
            f"{gpus_here or 'none'}.\nTo train without GPUs, pass train.device=cpu."
        )
    tasks = gpus or cluster.tasks_per_node or LOCAL_CPU_RANKS
    return Layout(nodes=1, tasks_per_node=tasks, gpus_per_node=gpus)


def _gpus_per_node(recipe: Recipe, unless_set: int) -> int:
    cluster = recipe.cluster
    if cluster.gpus_per_node == 0 and recipe.device == "cuda":
        raise InputError("train.device is cuda, but cluster.gpus_per_node is 0.")
    if cluster.gpus_per_node is not None:
        return cluster.gpus_per_node
    if recipe.device == "cuda":
        return cluster.tasks_per_node or unless_set
    return 0 if recipe.device == "cpu" or cluster.tasks_per_node else unless_set


def local_gpus() -> list[str]:
    """Return this machine's GPUs as entries for CUDA_VISIBLE_DEVICES, without starting CUDA."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        return []
    except subprocess.TimeoutExpired:
        raise InputError(
            "nvidia-smi hangs. To train without GPUs, pass train.device=cpu."
        ) from None
    if listing.returncode != 0 and os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
        raise InputError(
            f"this machine has a GPU driver, but nvidia-smi says: {listing.stdout.strip()}\n"
            "To train without GPUs, pass train.device=cpu."
        )
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    if count and "CUDA_VISIBLE_DEVICES" in os.environ:
        return visible_gpus(os.environ["CUDA_VISIBLE_DEVICES"])
    return [str(index) for index in range(count)]


def visible_gpus(variable: str) -> list[str]:
    """Split CUDA_VISIBLE_DEVICES. Like CUDA, stop at the first entry that names no device."""
    entries = []
    for entry in map(str.strip, variable.split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break
        entries.append(entry)
    return entries
