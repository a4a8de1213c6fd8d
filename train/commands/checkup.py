"""`hpc checkup`: one rank of the job that `hpc doctor` submits."""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hpc.commands.doctor import FINDINGS_FILE, Finding
from hpc.errors import DONE
from hpc.node import nccl, network
from hpc.process import logs
from hpc.scheduler.ranks import Place
from hpc.storage import files
from pipelines.decoding.images import BadImage
from pipelines.plan import shuffled
from train.data import facts
from train.data.sets import Data
from train.distributed import bandwidth, device, process, world
from train.distributed.collectives import my_share
from train.distributed.world import World
from train.settings.recipe import TrainingRecipe

READ_S = 3.0
SLOW_NODE = 0.5
"""A node is named when it reads at under this share of the typical node's speed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the doctor's run folder")
    parser.add_argument("--tune", action="store_true", help="also time other network settings")


def main(args: argparse.Namespace) -> int:
    settings = facts.load_recipe(str(args.run), [])
    with process.exit_on_failure():
        place = world.find_place()
        logs.to_stderr(timed=True, quiet=place.rank != 0)
        settings.check_packages()
        chosen = device.choose_device(settings, place)
        data = Data.open(settings, scoring=settings.eval.enabled, device=chosen)
        timed = _tune(settings, place, chosen) if args.tune and place.world_size > 1 else []
        bound = device.start(chosen, settings.container.image)
        with world.join(settings, place, bound, same=data.identity()) as ranks:
            node = nccl.inspect_node(network.interface_towards(os.environ["MASTER_ADDR"]))
            findings = [*_ranks(ranks), *_images(data, ranks), *_network(settings, node, ranks)]
            findings += [_trial(*each) for each in timed]
            record: dict[str, Any] = {"best": bandwidth.best(timed)} if timed else {}
            if ranks.rank == 0:
                record["findings"] = [asdict(finding) for finding in findings]
                files.write_json(args.run / FINDINGS_FILE, record)
    return DONE


def _tune(settings: TrainingRecipe, place: Place, chosen: torch.device) -> list[bandwidth.Trial]:
    """Run the trials before this process takes its GPU, which may allow only one process."""
    with world.join(settings, place, device.Bound(device=torch.device("cpu")), same={}) as ranks:
        timed = bandwidth.tune(ranks, chosen)
        with network.reserve_port() as free:  # The ranks meet again, and not in the old store.
            os.environ["MASTER_PORT"] = str(ranks.from_rank_zero(free.getsockname()[1]))
    return timed


def _ranks(ranks: World) -> Iterator[Finding]:
    hosts = ", ".join(dict.fromkeys(card.host for card in ranks.cards))
    yield Finding("ranks", "ok", f"{ranks.size} met, on {hosts}")
    yield Finding("device", "ok", f"{ranks.bound.name}, with {ranks.threads} CPUs for rank 0")
    if ranks.device.type == "cuda" and torch.version.cuda:  # Each rank has checked its own GPU.
        names = ", ".join(_from_all([ranks.bound.name], ranks))
        yield Finding("CUDA build", "ok", f"torch's CUDA {torch.version.cuda} runs on {names}")
    same = ranks.cards[0].same
    yield Finding("versions", "ok", ", ".join(f"{k} {same[k]}" for k in ("torch", "NCCL", "code")))
    for warning in _from_all(ranks.warnings, ranks):
        yield Finding("start-up", "warning", *warning.split("\n", 1))


def _images(data: Data, ranks: World) -> Iterator[Finding]:
    yield Finding("data", "ok", f"{len(data.train):,} images, the same on every rank")
    mine = shuffled(0, 0, len(data.train))[my_share(len(data.train))]
    began, images, size = time.monotonic(), 0, 0
    for index in mine.tolist():
        (content,) = data.train.fetch([index])
        if not isinstance(content, BadImage):
            images, size = images + 1, size + memoryview(content).nbytes  # type: ignore[arg-type]
        if time.monotonic() - began > READ_S:
            break
    took_s = time.monotonic() - began
    nodes: dict[str, tuple[float, float]] = {}
    speeds = ranks.from_all((images / took_s, size / took_s))
    for card, (rate, bytes_per_s) in zip(ranks.cards, speeds, strict=True):
        so_far = nodes.get(card.host, (0.0, 0.0))
        nodes[card.host] = (so_far[0] + rate, so_far[1] + bytes_per_s)
    typical = statistics.median_high(rate for rate, _ in nodes.values())
    for host, (rate, bytes_per_s) in nodes.items():
        detail = f"{rate:,.0f} images/s, {bytes_per_s / 1e6:,.0f} MB/s"
        slow = not data.train.in_memory and rate < SLOW_NODE * typical
        fix = "It is far slower than the other nodes. Exclude it." if slow else ""
        yield Finding(f"reads on {host}", "warning" if slow else "ok", detail, fix)

    loader = data.loader(data.train, ranks.device, ranks.threads)
    views = next(loader.centered(shuffled(0, 0, len(data.train))[:8], 8)).views
    yield Finding("decoding", "ok", f"by {data.backend}, on {views.device}")


def _network(settings: TrainingRecipe, node: nccl.Node, ranks: World) -> Iterator[Finding]:
    profile = nccl.detect(node) if settings.nccl.profile == "auto" else settings.nccl.profile
    yield Finding("network", "ok", f"profile {profile}, by way of {node.interface}")
    for setting in nccl.settings(settings.nccl, node, nccl.configured(os.environ)):
        value = os.environ[setting.name]
        reason = setting.reason if value == setting.value else "from your environment"
        yield Finding(setting.name, "set", value, reason)
    if node.has_rdma and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        fix = "RDMA needs `ulimit -l unlimited` before you submit."
        yield Finding("locked memory", "warning", "limited", fix)
    if transports := _from_all(ranks.transports, ranks):
        yield Finding("transport", "ok", ", ".join(transports))
    if ranks.size > 1:
        speed = bandwidth.measure(ranks.device)
        yield Finding(
            "all-reduce", "ok", f"{speed:.2f} GB/s bus bandwidth, by {dist.get_backend()}"
        )


def _trial(variables: dict[str, str], speed: float | None) -> Finding:
    tried = " ".join(f"{name}={value}" for name, value in variables.items()) or "the defaults"
    if speed is None:
        fix = "Leave this setting out." if variables else "See the ranks' logs."
        return Finding("tuning", "warning", f"{tried}: did not work in {bandwidth.TRIAL_S} s", fix)
    return Finding("tuning", "ok", f"{tried}: {speed:.2f} GB/s")


def _from_all(items: list[Any], ranks: World) -> list[Any]:
    return list(dict.fromkeys(item for each in ranks.from_all(items) for item in each))
