import socket

import pytest

from hpc.errors import Problem
from hpc.node import nccl, network
from hpc.settings.config import NcclConfig


def port(device, layer, state="4: ACTIVE"):
    folder = f"sys/class/infiniband/{device}/ports/1"
    return {f"{folder}/link_layer": layer, f"{folder}/state": state}


def node(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            (root / name).symlink_to(text[3:])
        else:
            (root / name).write_text(text + "\n")
    return nccl.inspect_node("eth0", root)


def chosen(found, already=None, **config):
    return {s.name: s.value for s in nccl.settings(NcclConfig(**config), found, already or {})}


EFA = port("rdmap0", "Unspecified") | {"sys/class/infiniband/rdmap0/device/driver": "-> ../efa"}
AZURE = {"sys/class/dmi/id/sys_vendor": "Microsoft Corporation", "opt/microsoft/ndv5/topo.xml": ""}


@pytest.mark.parametrize(
    ("files", "profile", "some"),
    [
        ({"sys/class/net/eth0/speed": "-1"}, "ethernet", {"NCCL_SOCKET_NTHREADS": None}),
        ({"sys/class/net/eth0/speed": "100000"}, "ethernet", {"NCCL_SOCKET_NTHREADS": "4"}),
        (port("mlx5_0", "InfiniBand", "1: DOWN"), "ethernet", {}),
        (port("mlx5_0", "InfiniBand"), "infiniband", {"NCCL_IB_HCA": None}),
        (
            port("mlx5_1", "InfiniBand") | port("mlx5_10", "Ethernet"),
            "infiniband",
            {"NCCL_IB_HCA": "=mlx5_1:1"},
        ),
        (port("mlx5_0", "Ethernet"), "roce", {"NCCL_IB_GID_INDEX": None}),
        (EFA, "efa", {"FI_EFA_USE_HUGE_PAGE": "0"}),
        ({"sys/class/cxi/cxi0/dev": ""}, "slingshot", {"NCCL_CROSS_NIC": "1", "NCCL_NET": None}),
        (
            AZURE | port("mlx5_ib0", "InfiniBand"),
            "azure",
            {"NCCL_TOPO_FILE": "/opt/microsoft/ndv5/topo.xml"},
        ),
    ],
)
def test_the_profile_follows_the_hardware(tmp_path, files, profile, some):
    found = node(tmp_path, files)
    variables = chosen(found)
    assert nccl.detect(found) == profile
    assert {name: variables.get(name) for name in some} == some
    assert (variables["NCCL_SOCKET_IFNAME"], variables["GLOO_SOCKET_IFNAME"]) == ("=eth0", "eth0")


def test_the_admin_and_the_user_are_never_overridden(tmp_path):
    files = {
        "etc/nccl.conf": "# site\nNCCL_SOCKET_IFNAME=hsn",
        "me/.nccl.conf": "NCCL_NET_GDR_LEVEL=SYS",
    }
    found = node(tmp_path, files | {"sys/class/cxi/cxi0/dev": ""})
    already = nccl.configured({"HOME": str(tmp_path / "me")}, tmp_path) | {"NCCL_CROSS_NIC": "0"}
    variables = chosen(found, already, env={"FI_MR_CACHE_MONITOR": "disabled"})
    assert not variables.keys() & {"NCCL_SOCKET_IFNAME", "NCCL_NET_GDR_LEVEL", "NCCL_CROSS_NIC"}
    assert variables["FI_MR_CACHE_MONITOR"] == "disabled"
    assert nccl.logging_to(tmp_path / "log", {"NCCL_DEBUG": "WARN"}) == {}


def test_of_several_values_the_one_that_nccl_reads_first_counts(tmp_path):
    node(tmp_path, {"etc/nccl.conf": "A=site\nB=first\nB=second", "me/.nccl.conf": "A=mine"})
    assert nccl.configured({"HOME": str(tmp_path / "me")}, tmp_path) == {"A": "mine", "B": "first"}


def test_only_debugging_variables_that_nobody_chose_are_named():
    env = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_HCA": "mlx5", "NCCL_ALGO": "Ring"}
    (warning,) = nccl.debugging_warnings(env, NcclConfig(env={"NCCL_ALGO": "Ring"}), nccl.Node())
    assert warning.startswith("NCCL_P2P_DISABLE=1")


def test_tcp_on_a_node_with_rdma_is_warned_about():
    line = "n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> {}\n".format
    fast = nccl.transports(line("1[1] via P2P/CUMEM") + line("8[0] [send] via NET/IB/0/GDRDMA"))
    slow = nccl.transports(
        line("1[1] via SHM/direct/direct") + line("8[0] [send] via NET/Socket/0")
    )
    assert (fast, slow) == (["NET/IB with GPUDirect", "P2P"], ["NET/Socket", "SHM"])
    rdma = nccl.Node(infiniband=("mlx5_0:1",))
    assert "libibverbs" in nccl.slow_transport_warning(slow, rdma)
    assert nccl.slow_transport_warning(fast, rdma) is None
    assert nccl.slow_transport_warning(slow, nccl.Node()) is None


def test_a_reserved_port_is_kept_from_other_jobs_and_open_to_our_own_server():
    with network.reserve_port() as ours:
        number = ours.getsockname()[1]
        with network.reserve_port(number) as theirs:
            assert theirs.getsockname()[1] != number
        with socket.create_server((network.LOOPBACK, number)):
            network.wait_for_port(network.LOOPBACK, number, 5)
        with pytest.raises(Problem, match=f"127.0.0.1, port {number}.*the port refused"):
            network.wait_for_port(network.LOOPBACK, number, 0.1)
