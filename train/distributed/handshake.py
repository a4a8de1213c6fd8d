"""The ranks' first exchange, through a key-value store.

It comes before any NCCL call, so that a missing or mismatched rank gives an error and not a hang.
"""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from hpc.errors import InputError, Problem
from hpc.node import network
from hpc.process import heartbeat
from hpc.process.polling import wait_until
from hpc.scheduler.ranks import Place
from hpc.tasks import launch

HOST_PATIENCE_S = 8
"""Rank 0 waits this much longer, so that a rank that can't reach it is first to say why."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """What a rank tells the others."""

    rank: int
    host: str
    pid: int
    device: str
    gpu: str | None
    """Its GPU's UUID."""

    machine: str
    """Identifies the physical machine. Containers with different host names may share its CPUs."""

    cpus: list[int]
    shm: int
    """The device number of its /dev/shm."""

    master: str | None
    """The address by which it knows rank 0's machine."""

    attempt: str | None
    same: dict[str, str]
    """What every rank must agree on: versions, code, settings and data."""


def open_store(url: str, place: Place, timeout_s: float) -> tuple[dist.Store, str | None]:
    """Return the key-value store that the ranks share, and the host that serves it."""
    if place.world_size == 1:
        return dist.HashStore(), network.LOOPBACK
    parts = urlsplit(url)
    if parts.scheme == "file":
        file_store = dist.FileStore(parts.path, place.world_size)
        if file_store.check([f"card/{place.rank}"]):
            raise InputError(f"{Path(parts.path)} is left from an earlier run. Remove it.")
        return file_store, None

    host, port = master_of(url, os.environ)
    # torchrun serves the store itself, and keeps it across restarts of its workers.
    borrowed = parts.scheme == "env" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serving = place.rank == 0 and not borrowed
    if not serving:
        network.wait_for_port(host, port, timeout_s)
    try:
        store = dist.TCPStore(
            network.LOOPBACK if serving else host,
            port,
            is_master=serving,
            timeout=timedelta(seconds=timeout_s + HOST_PATIENCE_S),
            wait_for_workers=False,
        )
    except dist.DistNetworkError as error:
        if "EADDRINUSE" in str(error):
            raise InputError(f"port {port} is in use. Give every rank another.") from None
        raise
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store), host


def leave_store(store: dist.Store, url: str, world_size: int) -> None:
    """The last rank to leave removes a store's file. Torch does that only if the garbage collector
    has freed the store on every rank."""
    if isinstance(store, dist.FileStore) and store.add("left", 1) == world_size:
        Path(urlsplit(url).path).unlink(missing_ok=True)


def master_of(url: str, env: Mapping[str, str]) -> tuple[str, int]:
    if url == "env://":
        host, port = env.get("MASTER_ADDR", ""), env.get("MASTER_PORT", "")
        complaint = "several ranks need MASTER_ADDR and MASTER_PORT, or --rendezvous."
    else:
        host, _, port = url.removeprefix("tcp://").rpartition(":")
        host = host.strip("[]") if url.startswith("tcp://") else ""
        complaint = f"--rendezvous is {url}. Write env://, tcp://HOST:PORT or file:///PATH."
    if not host or not port.isdigit() or not 0 < int(port) < 65536:
        raise InputError(complaint)
    return host, int(port)


def meet(store: dist.Store, card: Card, world_size: int, timeout_s: float) -> list[Card]:
    """Exchange cards with all ranks. Raise an error that names any rank that never arrives."""
    heartbeat.beat(f"{heartbeat.STARTING}: waiting for the other ranks")
    keys = [f"card/{rank}" for rank in range(world_size)]
    store.set(keys[card.rank], json.dumps(asdict(card)))
    deadline = time.monotonic() + timeout_s + HOST_PATIENCE_S
    while not store.check(keys) and not store.check(["absent"]):
        if time.monotonic() > deadline:
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            hosts = launch.hosts_of_ranks(os.environ, world_size)
            if absent:
                store.set("absent", launch.never_arrived(absent, hosts, timeout_s))
        time.sleep(0.02 if world_size < 32 else 0.5)
    missing = store.get("absent").decode() if store.check(["absent"]) else None
    cards = [] if missing else [Card(**json.loads(text)) for text in store.multi_get(keys)]

    # The store may live in rank 0's process, which must not leave before the others have read it.
    store.add("read", 1)
    if card.rank == 0:
        wait_until(lambda: store.add("read", 0) >= world_size, 1 if missing else HOST_PATIENCE_S)
    if missing:
        raise Problem(missing)
    return cards


def check(cards: Sequence[Card]) -> list[str]:
    """Refuse ranks that can't train together, and return warnings about those that can."""
    first = cards[0]
    for card in cards:
        for name, value in first.same.items():
            if card.same.get(name) != value:
                raise InputError(
                    f"the ranks differ in {name}: {_who(first)} has {value}, and "
                    f"{_who(card)} has {card.same.get(name)}.\n"
                    "Every node needs the same software, recipe and images."
                )

    warnings = []
    gpus: dict[str, Card] = {}
    hosts: dict[str, Card] = {}
    for card in cards:
        if card.gpu and (other := gpus.setdefault(card.gpu, card)) is not card:
            raise InputError(
                f"{_who(other)} and {_who(card)} have the same GPU ({card.gpu}).\n"
                "Ask for as many GPUs on each node as it has tasks."
            )
        neighbour = hosts.setdefault(card.host, card)
        if card.gpu and neighbour.shm != card.shm:
            warnings.append(
                f"ranks on {card.host} each have their own /dev/shm, so NCCL will send between "
                "them over the network.\nDon't use Apptainer's --contain."
            )
    return list(dict.fromkeys(warnings))


def _who(card: Card) -> str:
    return f"rank {card.rank} on {card.host}"
