"""HPE Slingshot."""

from hpc.nccl_profiles import Setting
from hpc.nccl_profiles.hardware import Node


def fits(node: Node) -> bool:
    return node.slingshot


def settings(node: Node) -> list[Setting]:
    # NCCL_NET is left unset. In an image without the plug-in, it would fail even a job on one GPU.
    return [
        Setting("NCCL_NET_GDR_LEVEL", "PHB", "use GPUDirect when GPU and NIC share a NUMA node"),
        Setting("NCCL_CROSS_NIC", "1", "every NIC is on the same fabric"),
        Setting("FI_CXI_DISABLE_HOST_REGISTER", "1", "registering host buffers can deadlock"),
        Setting("FI_MR_CACHE_MONITOR", "userfaultfd", "the default monitor can deadlock"),
        Setting("FI_CXI_DEFAULT_CQ_SIZE", "131072", "large jobs overflow the default queue"),
    ]
