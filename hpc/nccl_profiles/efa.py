"""Amazon's Elastic Fabric Adapter."""

from hpc.nccl_profiles import Setting
from hpc.nccl_profiles.hardware import Node


def fits(node: Node) -> bool:
    return node.efa


def settings(node: Node) -> list[Setting]:
    # Current libfabric and aws-ofi-nccl need nothing else.
    return [Setting("FI_EFA_USE_HUGE_PAGE", "0", "huge pages make a fork fail for want of memory")]
