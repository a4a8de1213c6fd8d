"""NCCL's settings for a node's network, each with its reason, and what NCCL made of them."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpc import network
from hpc.config import NcclConfig

DEBUGGING_VARIABLES = re.compile(
    r"NCCL_(P2P_DISABLE|P2P_LEVEL|SHM_DISABLE|IB_DISABLE|BUFFSIZE|NTHREADS|M(IN|AX)_NCHANNELS|ALGO"
    r"|PROTO|NET_GDR_(LEVEL|READ)|IB_QPS_PER_CONNECTION|IB_PCI_RELAXED_ORDERING|CUMEM_\w+"
    r"|NVLS_ENABLE)|(TORCH_)?NCCL_BLOCKING_WAIT|CUDA_LAUNCH_BLOCKING"
)
"""NVIDIA's guide says that these should not stay set in production."""

FAST_ETHERNET_MBIT = 100_000


@dataclass(frozen=True, kw_only=True)
class Node:
    """The network hardware of one machine."""

    interface: str | None = None
    """The one that reaches rank 0."""

    speed_mbit: int = 0
    infiniband: tuple[str, ...] = ()
    roce: tuple[str, ...] = ()
    """Active RDMA ports, such as mlx5_0:1."""

    efa: bool = False
    slingshot: bool = False
    azure_topology: str | None = None

    @property
    def has_rdma(self) -> bool:
        return bool(self.infiniband or self.roce or self.efa or self.slingshot)


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    reason: str


def inspect_node(interface: str | None, root: Path = Path("/")) -> Node:
    sys = root / "sys/class"
    ports: dict[str, list[str]] = {"InfiniBand": [], "Ethernet": []}
    efa = False
    for port in sorted(sys.glob("infiniband/*/ports/*")):
        device = port.parent.parent
        if (device / "device/driver").resolve().name == "efa":
            efa = True
        elif "ACTIVE" in _read(port / "state"):
            ports.get(_read(port / "link_layer"), []).append(f"{device.name}:{port.name}")
    speed = _read(sys / "net" / (interface or "") / "speed")
    topologies = list(root.glob("opt/microsoft/*/topo.xml"))
    on_azure = _read(sys / "dmi/id/sys_vendor") == "Microsoft Corporation" and len(topologies) == 1
    return Node(
        interface=interface,
        speed_mbit=int(speed) if speed.isdigit() else 0,
        infiniband=tuple(ports["InfiniBand"]),
        roce=tuple(ports["Ethernet"]),
        efa=efa,
        slingshot=any(sys.glob("cxi/cxi*")),
        azure_topology=f"/{topologies[0].relative_to(root)}" if on_azure else None,
    )


def detect(node: Node) -> str:
    found = {
        "slingshot": node.slingshot,
        "efa": node.efa,
        "azure": node.azure_topology,
        "infiniband": node.infiniband,
        "roce": node.roce,
    }
    return next((profile for profile, present in found.items() if present), "ethernet")


def _infiniband(node: Node) -> list[Setting]:
    if not (node.infiniband and node.roce):
        return []
    reason = "the node also has RDMA on Ethernet, which may not reach the other nodes"
    return [Setting("NCCL_IB_HCA", "=" + ",".join(node.infiniband), reason)]


def _roce(node: Node) -> list[Setting]:
    # NCCL finds the GID itself from 2.21 on. The traffic class is the site's to set.
    if not (node.infiniband and node.roce):
        return []
    return [Setting("NCCL_IB_HCA", "=" + ",".join(node.roce), "use only the RoCE ports")]


def _efa(node: Node) -> list[Setting]:
    # Current libfabric and aws-ofi-nccl need nothing else.
    return [Setting("FI_EFA_USE_HUGE_PAGE", "0", "huge pages make a fork fail for want of memory")]


def _slingshot(node: Node) -> list[Setting]:
    # Not NCCL_NET: in an image without the plug-in, that would fail even a job on one GPU.
    return [
        Setting("NCCL_NET_GDR_LEVEL", "PHB", "use GPUDirect when GPU and NIC share a NUMA node"),
        Setting("NCCL_CROSS_NIC", "1", "every NIC is on the same fabric"),
        Setting("FI_CXI_DISABLE_HOST_REGISTER", "1", "registering host buffers can deadlock"),
        Setting("FI_MR_CACHE_MONITOR", "userfaultfd", "the default monitor can deadlock"),
        Setting("FI_CXI_DEFAULT_CQ_SIZE", "131072", "large jobs overflow the default queue"),
    ]


def _azure(node: Node) -> list[Setting]:
    settings = [
        Setting("NCCL_IGNORE_CPU_AFFINITY", "1", "keep NCCL's threads near their GPU"),
        Setting("NCCL_IB_PCI_RELAXED_ORDERING", "1", "virtual machines lose bandwidth without it"),
    ]
    if node.azure_topology:
        reason = "the virtual machine hides its real PCI layout"
        settings.append(Setting("NCCL_TOPO_FILE", node.azure_topology, reason))
    return settings + _infiniband(node)


def _ethernet(node: Node) -> list[Setting]:
    if node.speed_mbit < FAST_ETHERNET_MBIT:
        return []
    reason = "one socket can't fill a link of 100 Gbit/s"
    return [
        Setting(name, "4", reason) for name in ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
    ]


PROFILES: dict[str, Callable[[Node], list[Setting]]] = {
    "infiniband": _infiniband,
    "roce": _roce,
    "efa": _efa,
    "slingshot": _slingshot,
    "azure": _azure,
    "ethernet": _ethernet,
}


def configured(env: Mapping[str, str], root: Path = Path("/")) -> dict[str, str]:
    """Return what the admin's and the user's nccl.conf set."""
    own = env.get("NCCL_CONF_FILE") or Path(env.get("HOME", "/")) / ".nccl.conf"
    text = f"{_read(root / 'etc/nccl.conf')}\n{_read(Path(own))}"
    return dict(re.findall(r"(?m)^(\w+)=(.*)$", text))


def settings(config: NcclConfig, node: Node, already: Mapping[str, str]) -> list[Setting]:
    """Return the variables to set. A variable beats nccl.conf, so `already` must hold that too."""
    own = [Setting(name, value, "nccl.env") for name, value in config.env.items()]
    if config.profile == "none":
        return own
    already = {**already, **config.env}
    ours = PROFILES[detect(node) if config.profile == "auto" else config.profile](node)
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
    """Return the variables that make NCCL write its choices to `file`, unless its log is taken."""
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
        fix = (
            "The container needs libibverbs and /dev/infiniband, and NCCL_IB_DISABLE must be unset."
        )
    return f"NCCL IS USING TCP although this node has RDMA, which is many times slower.\n{fix}"


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
