"""Timing all-reduce, and timing it again under other network settings."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from hpc.node import nccl, network
from hpc.storage import files
from train.distributed.world import World

BYTES = {"cuda": 2**28, "cpu": 2**24}
ROUNDS = 5
TRIAL_S = 60
WORTH_CHANGING = 1.1
"""A setting must beat the defaults by this factor, since timings vary."""

SOCKET_THREADS = ((2, 2), (4, 4), (8, 4))
"""Threads, and sockets for each. NCCL allows 64 sockets in all."""

Trial = tuple[dict[str, str], float | None]


def measure(device: torch.device) -> float:
    """Return bus bandwidth in GB/s, as nccl-tests defines it."""
    tensor = torch.zeros(BYTES[device.type] // 4, device=device)

    def rounds(count: int) -> float:
        began = time.monotonic()
        for _ in range(count):
            dist.all_reduce(tensor)
        tensor[0].item()  # waits for the GPU
        return (time.monotonic() - began) / count

    rounds(2)
    size = dist.get_world_size()
    return tensor.nbytes / rounds(ROUNDS) * 2 * (size - 1) / size / 1e9


def candidates(interfaces: Collection[str], *, nccl_on_tcp: bool) -> list[dict[str, str]]:
    """Return only settings that NVIDIA's guide allows in production. The first is the defaults."""
    found: list[dict[str, str]] = [{}]
    found += [{"NCCL_SOCKET_IFNAME": f"={i}", "GLOO_SOCKET_IFNAME": i} for i in sorted(interfaces)]
    for threads, sockets in SOCKET_THREADS if nccl_on_tcp else ():
        found.append({"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(sockets)})
    return found


def best(trials: Sequence[Trial]) -> dict[str, str]:
    """Return the fastest choice for each group of variables that beats the defaults."""
    (_, default), *others = trials
    chosen: dict[str, str] = {}
    for variables, speed in sorted(others, key=lambda trial: trial[1] or 0):
        if speed and speed > WORTH_CHANGING * (default or 0):
            chosen |= variables
    return chosen


def tune(ranks: World, device: torch.device | None = None) -> list[Trial]:
    """Time each candidate in fresh processes, because NCCL reads its settings only once.

    `device` is what they use, if it is not the ranks' own. A GPU in exclusive mode takes only one
    process, so for that the ranks must have joined on the CPU.
    """
    device = device or ranks.device
    shared = set.intersection(*ranks.from_all(_interfaces()))
    several_nodes = len({card.host for card in ranks.cards}) > 1
    with tempfile.NamedTemporaryFile() as log:
        default = _trial({}, ranks, device, nccl_log=log.name)
        on_tcp = ranks.any("NET/Socket" in nccl.transports(files.tail(Path(log.name), 10**7)))[0]
    _, *others = candidates(shared if several_nodes else (), nccl_on_tcp=on_tcp)
    return [({}, default), *((each, _trial(each, ranks, device)) for each in others)]


def _interfaces() -> set[str]:
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in up and not name.startswith(("docker", "virbr"))
        if any(a.family == socket.AF_INET and not network.is_loopback(a.address) for a in addresses)
    }


def _trial(
    variables: dict[str, str], ranks: World, device: torch.device, nccl_log: str = os.devnull
) -> float | None:
    with network.reserve_port() as reservation:
        port = ranks.from_rank_zero(reservation.getsockname()[1])
        env = os.environ | variables | {"MASTER_PORT": str(port)}
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": nccl_log}
        speed = None
        with contextlib.suppress(subprocess.SubprocessError):
            command = [sys.executable, "-P", "-m", __name__, str(device)]
            output = subprocess.check_output(command, env=env, timeout=TRIAL_S)
            speed = float(output.split()[-1])
    speeds = ranks.from_all(speed)
    return None if None in speeds else min(filter(None, speeds))


def _time_in_this_process(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=timedelta(seconds=TRIAL_S),
        device_id=device if on_gpu else None,
    )
    speed = measure(device)
    dist.destroy_process_group()
    print(speed)


if __name__ == "__main__":
    _time_in_this_process(torch.device(sys.argv[1]))
