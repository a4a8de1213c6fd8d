"""Checking that Slurm will accept a job, and explaining a refusal in terms of the recipe's keys."""

import math
import re
from dataclasses import dataclass

from hpc.errors import InputError, suggest
from hpc.scheduler import batch_script, slurm
from hpc.scheduler.layout import Layout
from hpc.settings.config import ClusterConfig, slurm_seconds


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    partition: str
    default: bool
    time_limit: str
    cpus: int
    mem_mb: int
    gpus: int


def check(script: str, cluster: ClusterConfig, layout: Layout) -> None:
    """Raise InputError if Slurm would refuse the script, or never start it.

    `sbatch --test-only` decides, because a site's plug-ins may change any limit. sinfo is used only
    to explain a refusal.
    """
    try:
        batch_script.test(script)
    except slurm.SlurmError as error:
        reason = explain(nodes(), cluster, layout)
        if reason is None and re.search(
            r"down, drained or reserved|Nodes required for", str(error)
        ):
            return  # They may come back, and the job can wait for them.
        raise InputError(reason or f"Slurm would not take the job: {error}") from None
    # Slurm takes a job that is over the partition's time, and never starts it. A QOS may allow it.
    if cluster.time and not cluster.qos:
        everything = nodes()
        wanted = [node for node in everything if node.partition in _wanted(everything, cluster)]
        if wanted and all(_too_long(cluster, node) for node in wanted):
            raise InputError(explain(everything, cluster, layout))


def nodes() -> list[Node]:
    return parse(slurm.call("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%l|%c|%m|%G"))


def parse(sinfo: str) -> list[Node]:
    found = []
    for line in sinfo.splitlines():
        name, partition, time_limit, cpus, mem, gres = line.split("|")
        gpus = re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=$|[,(])", gres)
        found.append(
            Node(
                name=name,
                partition=partition.rstrip("*"),
                default=partition.endswith("*"),
                time_limit=time_limit,
                cpus=int(cpus.rstrip("+")),
                mem_mb=int(mem.rstrip("+")),
                gpus=sum(map(int, gpus)),
            )
        )
    return found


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
