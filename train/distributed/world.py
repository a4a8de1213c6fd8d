"""Connecting the ranks: the handshake, NCCL's variables, and the process groups."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from hpc.errors import InputError
from hpc.node import cgroups, nccl, network
from hpc.process import heartbeat, logs
from hpc.scheduler import ranks
from hpc.scheduler.ranks import Place
from hpc.state import snapshot
from hpc.storage import files
from hpc.storage.runfolder import Attempt
from hpc.tasks import launch
from train.distributed import collectives, handshake, process
from train.distributed.device import Bound, bind
from train.distributed.handshake import Card
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

LONGEST_WORK_ALONE = timedelta(hours=12)

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class World:
    rank: int
    size: int
    bound: Bound
    threads: int
    cards: list[Card]
    control: dist.ProcessGroup
    """A group on the CPU, so that agreeing on something never waits for the GPU."""

    timeout: timedelta
    """The timeout of every process group."""

    transports: list[str]
    """How NCCL sends from this rank."""

    warnings: list[str]

    @property
    def device(self) -> torch.device:
        return self.bound.device

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any rank raised it."""
        if collectives.is_alone():
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.control)
        return [bool(vote) for vote in votes.tolist()]

    def wait(self) -> None:
        """Wait for ranks that have long work of their own. One that dies is noticed at once."""
        options = dist.AllreduceOptions()
        options.timeout = max(self.timeout, LONGEST_WORK_ALONE)
        self.control.allreduce([torch.zeros(1)], options).wait()

    def to_rank_zero(self, value: _T) -> list[_T]:
        """Return every rank's value on rank 0, and none on the others."""
        values = [value] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.control)
        return values or []

    def from_rank_zero(self, value: _T) -> _T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def from_all(self, value: _T) -> list[_T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values


def find_place() -> Place:
    if place := ranks.standard_place(os.environ):
        return place
    if (step := ranks.slurm_place(os.environ)) and step.world_size > 1:
        raise InputError("under srun, start the tasks with `hpc run`, which sets the ranks up.")
    return Place()


def take_place(recipe: TrainingRecipe) -> tuple[Place, Bound]:
    """Find this process's rank, set its logging up, and bind its device."""
    place = find_place()
    logs.to_stderr(timed=True, quiet=place.rank != 0)
    return place, bind(recipe, place)


@contextlib.contextmanager
def join(
    recipe: TrainingRecipe,
    place: Place,
    bound: Bound,
    *,
    same: Mapping[str, str],
    attempt: Attempt | None = None,
    rendezvous: str = "env://",
) -> Iterator[World]:
    """Connect to the other ranks for the length of the block.

    `same` holds further values that all ranks must agree on. Rank 0 writes its records in
    `attempt`.
    """
    attempt = attempt or process.supervised_attempt()
    heartbeat.beat(f"{heartbeat.STARTING}: looking for rank 0")
    store, master = handshake.open_store(rendezvous, place, recipe.watchdog.startup_s)
    card = _card(place, bound, master, attempt, {**_versions(bound), **same})
    cards = handshake.meet(store, card, place.world_size, recipe.watchdog.startup_s)
    warnings = handshake.check(cards)
    if place.rank == 0 and attempt:
        shown = ("rank", "host", "pid", "device")
        files.write_json(attempt.ranks, [{key: vars(c)[key] for key in shown} for c in cards])
    if bound.has_time_limit:
        warnings.append(
            f"a display limits the kernels of rank {place.rank}'s GPU on {card.host}, so a wait "
            'for a slow rank can end in "the launch timed out".\nUse a GPU that drives no display.'
        )

    threads = _threads(card, cards)
    limit = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else threads
    torch.set_num_threads(min(threads, limit))
    node = nccl.inspect_node(network.interface_towards(_peer_address(card, cards)))
    warnings += _set_nccl_up(recipe, node)
    # Without a supervisor only rank 0 has a place for its log.
    nccl_log = _keep_nccl_log(attempt, place.rank) if bound.uuid and attempt else None
    # Under a watchdog the collectives need no real timeout, because it can name the rank at fault.
    limits_s = [recipe.watchdog.stall_s, recipe.watchdog.startup_s]
    if recipe.train.compiles_on(bound.device.type):  # A rank with a warm cache waits for the rest.
        limits_s.append(recipe.watchdog.compile_s)
    timeout = timedelta(days=7) if heartbeat.is_watched() else timedelta(seconds=max(limits_s))
    control = _start_groups(store, place, bound.device, timeout)
    transports = nccl.transports(files.tail(nccl_log, 10**7)) if nccl_log else []
    warnings += filter(None, [nccl.slow_transport_warning(transports, node)])

    world = World(
        rank=place.rank,
        size=place.world_size,
        bound=bound,
        threads=threads,
        cards=cards,
        control=control,
        timeout=timeout,
        transports=transports,
        warnings=warnings,
    )
    _report(world)
    yield world
    # An error skips this, because the other ranks may be in a collective and would never arrive.
    world.wait()
    dist.destroy_process_group()
    handshake.leave_store(store, rendezvous, place.world_size)


def _versions(bound: Bound) -> dict[str, str]:
    on_gpu = bound.device.type == "cuda"
    return {
        "torch": str(torch.__version__),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else "none",
        "code": snapshot.fingerprint(),
        "device type": bound.device.type,
    }


def _card(
    place: Place, bound: Bound, master: str | None, attempt: Attempt | None, same: dict[str, str]
) -> Card:
    boot_id, shm = Path("/proc/sys/kernel/random/boot_id"), Path("/dev/shm")
    linux = boot_id.exists()
    address = None
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(master or socket.gethostname())
    return Card(
        rank=place.rank,
        host=launch.host_name(os.environ),
        pid=os.getpid(),
        device=str(bound.device),
        gpu=bound.uuid,
        machine=boot_id.read_text() if linux else socket.gethostname(),
        cpus=sorted(os.sched_getaffinity(0) if linux else range(os.cpu_count() or 1)),
        shm=shm.stat().st_dev if shm.exists() else 0,
        master=address,
        attempt=str(attempt.path) if attempt else None,
        same=same,
    )


def _threads(card: Card, cards: Sequence[Card]) -> int:
    neighbours = [other.cpus for other in cards if other.machine == card.machine]
    # A site that doesn't bind tasks to CPUs still expects them to keep to their number.
    granted = float(os.environ.get("SLURM_CPUS_PER_TASK", "inf"))
    return ranks.cpu_share(
        card.cpus, neighbours, min(granted, cgroups.cpu_quota() / len(neighbours))
    )


def _peer_address(card: Card, cards: Sequence[Card]) -> str:
    """Return an address on the network that joins the ranks. To itself, rank 0 may be loopback."""
    known = [c.master for c in cards if c.master and not network.is_loopback(c.master)]
    if known:
        return known[0]
    others = [other.host for other in cards if other.host != card.host]
    return others[0] if others else network.LOOPBACK


def _set_nccl_up(recipe: TrainingRecipe, node: nccl.Node) -> list[str]:
    """Set what a supervisor, if there is one, has not. Return any warning."""
    already = nccl.configured(os.environ) | dict(os.environ)
    shared = recipe.train.batch_norm in ("global", "node") or recipe.train.shard
    if shared and "NCCL_LAUNCH_ORDER_IMPLICIT" not in already:
        # Batch norm and sharding have communicators of their own, and two at once could deadlock.
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    os.environ.update({s.name: s.value for s in nccl.settings(recipe.nccl, node, already)})
    return nccl.debugging_warnings(os.environ, recipe.nccl, node)


def _keep_nccl_log(attempt: Attempt, rank: int) -> Path | None:
    """Send NCCL's log to the attempt's folder, and return its path. Return None if it is set up
    already."""
    # The default prefix is shared by all of a user's jobs.
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(attempt.path / "flight-recorder-"))
    file = attempt.path / f"nccl-{rank}.log"
    variables = nccl.logging_to(file, nccl.configured(os.environ) | dict(os.environ))
    os.environ.update(variables)
    return file if variables else None


def _start_groups(
    store: dist.Store, place: Place, device: torch.device, timeout: timedelta
) -> dist.ProcessGroup:
    """Start the default group, for tensors on the device, and return the control group."""
    heartbeat.beat(f"{heartbeat.STARTING}: connecting to the other ranks")
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.PrefixStore("groups", store),
        rank=place.rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    control = dist.new_group(backend="gloo", timeout=timeout, group_desc="control")
    assert isinstance(control, dist.ProcessGroup)
    # NCCL connects at the first collective, and only then does its log say how.
    first = torch.ones(1, device=device)
    dist.all_reduce(first)
    first.item()
    return control


def _report(world: World) -> None:
    """Log every rank's transports and warnings once, from rank 0."""
    findings = world.from_all((world.transports, world.warnings))
    if world.rank != 0:
        return
    if used := sorted({transport for transports, _ in findings for transport in transports}):
        log.info(f"NCCL sends by: {', '.join(used)}.")
    elif world.device.type == "cuda" and world.size > 1:
        log.info("To see which transport NCCL chose, read its log with NCCL_DEBUG=INFO.")
    for warning in dict.fromkeys(warning for _, warnings in findings for warning in warnings):
        log.warning(warning)
