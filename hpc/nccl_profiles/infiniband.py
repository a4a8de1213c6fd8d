"""InfiniBand."""

from hpc.nccl_profiles import Setting
from hpc.nccl_profiles.hardware import Node


def fits(node: Node) -> bool:
    return bool(node.infiniband)


def settings(node: Node) -> list[Setting]:
    if not (node.infiniband and node.roce):
        return []
    reason = "the node also has RDMA on Ethernet, which may not reach the other nodes"
    return [Setting("NCCL_IB_HCA", "=" + ",".join(node.infiniband), reason)]
