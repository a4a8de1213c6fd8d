"""RDMA over Ethernet."""

from hpc.nccl_profiles import Setting
from hpc.nccl_profiles.hardware import Node


def fits(node: Node) -> bool:
    return bool(node.roce)


def settings(node: Node) -> list[Setting]:
    # NCCL finds the GID itself from 2.21 on. The traffic class is the site's to set.
    if not (node.infiniband and node.roce):
        return []
    return [Setting("NCCL_IB_HCA", "=" + ",".join(node.roce), "use only the RoCE ports")]
