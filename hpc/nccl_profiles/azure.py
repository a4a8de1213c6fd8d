"""Azure's virtual machines with InfiniBand."""

from hpc.nccl_profiles import Setting, infiniband
from hpc.nccl_profiles.hardware import Node


def fits(node: Node) -> bool:
    return bool(node.azure_topology)


def settings(node: Node) -> list[Setting]:
    own = [
        Setting("NCCL_IGNORE_CPU_AFFINITY", "1", "keep NCCL's threads near their GPU"),
        Setting("NCCL_IB_PCI_RELAXED_ORDERING", "1", "virtual machines lose bandwidth without it"),
    ]
    if node.azure_topology:
        reason = "the virtual machine hides its real PCI layout"
        own.append(Setting("NCCL_TOPO_FILE", node.azure_topology, reason))
    return own + infiniband.settings(node)
