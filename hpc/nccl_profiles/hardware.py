"""What network hardware a node has, as sysfs tells it."""

from dataclasses import dataclass
from pathlib import Path

from hpc.storage.files import read_or_empty


@dataclass(frozen=True, kw_only=True)
class Node:
    """The network hardware of one machine."""

    interface: str | None = None
    """The network interface that reaches rank 0."""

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


def inspect_node(interface: str | None, root: Path = Path("/")) -> Node:
    sys = root / "sys/class"
    ports: dict[str, list[str]] = {"InfiniBand": [], "Ethernet": []}
    efa = False
    for port in sorted(sys.glob("infiniband/*/ports/*")):
        device = port.parent.parent
        if (device / "device/driver").resolve().name == "efa":
            efa = True
        elif "ACTIVE" in read_or_empty(port / "state"):
            ports.get(read_or_empty(port / "link_layer"), []).append(f"{device.name}:{port.name}")
    speed = read_or_empty(sys / "net" / (interface or "") / "speed")
    topologies = list(root.glob("opt/microsoft/*/topo.xml"))
    vendor = read_or_empty(sys / "dmi/id/sys_vendor")
    on_azure = vendor == "Microsoft Corporation" and len(topologies) == 1
    return Node(
        interface=interface,
        speed_mbit=int(speed) if speed.isdigit() else 0,
        infiniband=tuple(ports["InfiniBand"]),
        roce=tuple(ports["Ethernet"]),
        efa=efa,
        slingshot=any(sys.glob("cxi/cxi*")),
        azure_topology=f"/{topologies[0].relative_to(root)}" if on_azure else None,
    )
