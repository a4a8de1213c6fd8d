"""Drafting a site profile from what Slurm says of an unknown cluster."""

import contextlib
import getpass
import json
from collections import Counter

from hpc.errors import Problem
from hpc.scheduler import partitions, slurm
from hpc.scheduler.partitions import Node


def draft() -> str:
    accounts: list[str] = []
    with contextlib.suppress(slurm.SlurmError):  # Not every site has accounting.
        query = ["show", "associations", f"user={getpass.getuser()}", "format=Account"]
        accounts = sorted(set(slurm.call("sacctmgr", "--noheader", "--parsable2", *query).split()))
    # Without --all, sinfo leaves out the partitions that are hidden or closed to this user.
    visible = slurm.call("sinfo", "--noheader", "--format=%R").split()
    return describe([node for node in partitions.nodes() if node.partition in visible], accounts)


def describe(nodes: list[Node], accounts: list[str]) -> str:
    """Choose the partition with the most GPUs, and describe its commonest kind of node."""
    if not nodes:
        raise Problem("Slurm shows no partition here.\n`hpc copy` lists profiles to start from.")
    totals: Counter[str] = Counter()
    for node in sorted(nodes, key=lambda node: not node.default):  # The default wins a tie.
        totals[node.partition] += node.gpus
    partition = totals.most_common(1)[0][0]
    mine = [node for node in nodes if node.partition == partition]
    kinds = Counter((n.gpus, n.cpus) for n in mine if n.gpus or not totals[partition])
    gpus, cpus = kinds.most_common(1)[0][0]
    others = ", ".join(name for name, total in totals.items() if total and name != partition)

    lines = [
        "# Drafted from what Slurm says. Check it against your site's guide.",
        "cluster:",
        f"  partition: {json.dumps(partition)}" + f"  # GPUs are also in: {others}" * bool(others),
        f"  gpus_per_node: {gpus}" if gpus else "  # Slurm shows no GPUs. If there are, see omit.",
        f"  cpus_per_task: {cpus // max(gpus, 1)}  # a node's CPUs, divided by its GPUs",
    ]
    if mine[0].time_limit[:1].isdigit():
        lines.append(f"  time: {mine[0].time_limit}  # the limit: a longer run requeues itself")
    if len(accounts) == 1:
        lines.append(f"  account: {json.dumps(accounts[0])}")
    elif accounts:
        lines.append(f"  # account: one of {', '.join(accounts)}")
    lines.append("  # omit: [gpus-per-node, mem]  # options that the site refuses")
    lines.append("  # setup: [module load apptainer]")
    return "\n".join(lines) + "\n"
