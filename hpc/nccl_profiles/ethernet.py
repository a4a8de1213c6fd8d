"""Plain TCP, which any node can do."""

from hpc.nccl_profiles import Setting
from hpc.nccl_profiles.hardware import Node

FAST_MBIT = 100_000


def fits(node: Node) -> bool:
    return True


def settings(node: Node) -> list[Setting]:
    if node.speed_mbit < FAST_MBIT:
        return []
    reason = "one socket can't fill a link of 100 Gbit/s"
    return [
        Setting(name, "4", reason) for name in ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
    ]
