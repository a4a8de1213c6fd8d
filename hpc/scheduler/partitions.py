"""Checking that Slurm will accept a job, and explaining a refusal in terms of the recipe's keys."""

import contextlib
import logging
import math
import re
from dataclasses import dataclass, replace

from hpc.errors import InputError, suggest
from hpc.scheduler import batch_script, slurm
from hpc.scheduler.layout import Layout
from hpc.settings.config import ClusterConfig, slurm_seconds
from hpc.settings.values import Names

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    partition: str
    default: bool
    time_limit: str
    cpus: int
    mem_mb: int
    gpus: int
    gpu_names: tuple[str, ...] = ()
    """The types of its GPUs. One that Slurm has no name for is empty."""


def check(script: str, cluster: ClusterConfig, layout: Layout) -> None:
    """Raise InputError if Slurm would refuse the script.

    Only `sbatch --test-only` decides, because a site's plug-ins may change any part of a request.
    """
    try:
        partition = batch_script.test(script)
    except slurm.SlurmError as error:
        if error.unanswered:
            return
        reason = refusal(error, cluster, layout)
        # Nodes that are away may come back, and the job can wait for them.
        if "\n" in reason or not re.search(r"down, drained or reserved|Nodes required for", reason):
            raise InputError(reason) from None
        return
    # Slurm takes a job that is over the partition's time, and starts it only if a QOS allows that.
    if (
        partition
        and cluster.time
        and (hint := _hint(replace(cluster, partition=Names(partition)), layout))
    ):
        log.warning(f"Slurm takes the job, but may never start it: {hint}")


def refusal(error: slurm.SlurmError, cluster: ClusterConfig, layout: Layout) -> str:
    """Return Slurm's own words, and below them a hint in terms of the recipe's keys."""
    about_resources = re.search(
        r"(?i)partition|node|gres|time limit|memory|cpu|processor", str(error)
    )
    hint = about_resources and "account" not in str(error) and _hint(cluster, layout)
    return f"Slurm would not take the job: {error}" + (f"\n{hint}" if hint else "")


def _hint(cluster: ClusterConfig, layout: Layout) -> str | None:
    if "clusters" in cluster.sbatch:  # sinfo would describe another cluster.
        return None
    if "gpus-per-node" in cluster.omit:
        layout = replace(layout, gpus_per_node=0)
    with contextlib.suppress(slurm.SlurmError):
        if everything := nodes():  # A site may hide its partitions.
            return explain(everything, cluster, layout)
    return None


def nodes() -> list[Node]:
    return parse(slurm.call("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%l|%c|%m|%G"))


def parse(sinfo: str) -> list[Node]:
    found = []
    for line in sinfo.splitlines():
        name, partition, time_limit, cpus, mem, gres = line.split("|")
        gpus = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres)
        found.append(
            Node(
                name=name,
                partition=partition.rstrip("*"),
                default=partition.endswith("*"),
                time_limit=time_limit,
                cpus=int(cpus.rstrip("+")),
                mem_mb=int(mem.rstrip("+")),
                gpus=sum(int(count) for _, count in gpus),
                gpu_names=tuple(kind for kind, _ in gpus),
            )
        )
    return found


def gpu_names(everything: list[Node], cluster: ClusterConfig) -> list[str]:
    """Return the types of GPU in the partitions that the job may run in."""
    wanted = _wanted(everything, cluster)
    return [name for node in everything if node.partition in wanted for name in node.gpu_names]


def explain(everything: list[Node], cluster: ClusterConfig, layout: Layout) -> str | None:
    known = list(dict.fromkeys(node.partition for node in everything))
    wanted = _wanted(everything, cluster)
    for name in wanted:
        if name not in known:
            return (
                f'cluster.partition is "{name}", which this cluster does not have.'
                f"{suggest(name, known)}\nIts partitions: {', '.join(known)}."
            )

    def misfit(name: str) -> str | None:
        return _misfit([node for node in everything if node.partition == name], cluster, layout)

    reason = next(filter(None, map(misfit, wanted)), None)
    fitting = [name for name in known if misfit(name) is None]
    return f"{reason}\nIt would fit in: {', '.join(fitting)}." if reason and fitting else reason


def _wanted(everything: list[Node], cluster: ClusterConfig) -> list[str]:
    if cluster.partition:
        return cluster.partition.split(",")
    return [node.partition for node in everything if node.default][:1]


def _too_long(cluster: ClusterConfig, node: Node) -> bool:
    limit_s = slurm_seconds(node.time_limit) if node.time_limit[:1].isdigit() else None
    return bool(cluster.time and limit_s and (cluster.time_s or math.inf) > limit_s)


def _misfit(partition: list[Node], cluster: ClusterConfig, layout: Layout) -> str | None:
    where = f'partition "{partition[0].partition}"'
    cpus = cluster.cpus_per_task * layout.tasks_per_node
    needs = [
        ("gpus", layout.gpus_per_node, f"cluster.gpus_per_node is {layout.gpus_per_node}", "GPUs"),
        ("cpus", cpus, f"cluster.cpus_per_task makes {cpus} CPUs a node", "CPUs"),
        ("mem_mb", (cluster.mem_gb or 0) * 1024, f"cluster.mem_gb is {cluster.mem_gb}", "MB"),
    ]
    able = partition
    for field, amount, asked, unit in needs:
        most = max(getattr(node, field) for node in able)
        if most < amount:
            return f"{asked}, but nodes in {where} have {most} {unit}."
        able = [node for node in able if getattr(node, field) >= amount]
    if len(able) < cluster.min_nodes:
        return f"cluster.nodes is {cluster.nodes}, but {where} has {len(able)} such nodes."
    if _too_long(cluster, partition[0]):
        return (
            f"cluster.time is {cluster.time}, but {where} allows {partition[0].time_limit}. "
            "Ask for that: a longer run requeues itself."
        )
    return None
