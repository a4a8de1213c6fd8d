"""Choosing NCCL's variables for a node, and reading from its log which transport it used."""

import re
from collections.abc import Mapping
from pathlib import Path

from hpc.nccl_profiles import Setting, detect, settings_of
from hpc.nccl_profiles.hardware import Node, inspect_node
from hpc.node import network
from hpc.settings.config import NcclConfig
from hpc.storage.files import read_or_empty

DEBUGGING_VARIABLES = re.compile(
    r"NCCL_(P2P_DISABLE|P2P_LEVEL|SHM_DISABLE|IB_DISABLE|BUFFSIZE|NTHREADS|M(IN|AX)_NCHANNELS|ALGO"
    r"|PROTO|NET_GDR_(LEVEL|READ)|IB_QPS_PER_CONNECTION|IB_PCI_RELAXED_ORDERING|CUMEM_\w+"
    r"|NVLS_ENABLE)|(TORCH_)?NCCL_BLOCKING_WAIT|CUDA_LAUNCH_BLOCKING"
)
"""NVIDIA's guide says that these should not stay set in production."""


def configured(env: Mapping[str, str], root: Path = Path("/")) -> dict[str, str]:
    """Return what the admin's and the user's nccl.conf set. NCCL keeps the first value it reads."""
    own = env.get("NCCL_CONF_FILE") or Path(env.get("HOME", "/")) / ".nccl.conf"
    text = f"{read_or_empty(Path(own))}\n{read_or_empty(root / 'etc/nccl.conf')}"
    return dict(reversed(re.findall(r"(?m)^(\w+)=(.*)$", text)))


def settings(config: NcclConfig, node: Node, already: Mapping[str, str]) -> list[Setting]:
    """Return the variables to set. Those in `already` are left alone.

    `already` must include the settings of nccl.conf, because a variable would override them.
    """
    own = [Setting(name, value, "nccl.env") for name, value in config.env.items()]
    if config.profile == "none":
        return own
    already = {**already, **config.env}
    ours = settings_of(detect(node) if config.profile == "auto" else config.profile, node)
    if node.interface:
        ours += [
            Setting("NCCL_SOCKET_IFNAME", f"={node.interface}", "it reaches rank 0"),
            Setting("GLOO_SOCKET_IFNAME", node.interface, "a host's name often means loopback"),
        ]
    return [setting for setting in ours if setting.name not in already] + own


def settings_here(config: NcclConfig, master: str | None, env: Mapping[str, str]) -> list[Setting]:
    node = inspect_node(network.interface_towards(master) if master else None)
    return settings(config, node, configured(env) | dict(env))


def debugging_warnings(env: Mapping[str, str], config: NcclConfig, node: Node) -> list[str]:
    """Name the debugging variables that neither a profile nor the recipe chose."""
    meant = {setting.name for setting in settings(config, node, {})}
    return [
        f"{name}={value} is meant for debugging, and may slow the run.\nUnset it."
        for name, value in sorted(env.items())
        if DEBUGGING_VARIABLES.fullmatch(name) and name not in meant
    ]


def logging_to(file: Path, already: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that send NCCL's log to `file`, unless the user has set that log up."""
    if "NCCL_DEBUG" in already or "NCCL_DEBUG_FILE" in already or "%" in str(file):
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(file)}


def transports(log: str) -> list[str]:
    """Return the ways by which a rank sends to its peers, from its log after a collective."""
    routes = re.findall(r"(?<!\[receive\]) via (P2P|SHM|NET/[^/\n]+)(\S*)", log)
    return sorted({kind + (" with GPUDirect" if "GDRDMA" in rest else "") for kind, rest in routes})


def slow_transport_warning(used: list[str], node: Node) -> str | None:
    if "NET/Socket" not in used or not node.has_rdma:
        return None
    if node.efa or node.slingshot:
        fix = "Put libfabric and the aws-ofi-nccl plug-in in the image, or bind the site's."
    else:
        fix = "Give the container libibverbs and /dev/infiniband, and unset NCCL_IB_DISABLE."
    return f"NCCL IS USING TCP although this node has RDMA, which is many times slower.\n{fix}"
