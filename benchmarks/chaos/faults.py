"""The faults. Each strikes on entering its block, and is mended on leaving it."""

import contextlib
import os
import random
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import psutil

from benchmarks.chaos.subject import CLUSTER, RANKS, SMALL_DISK, STALL_S, Subject, cluster


class Fault(NamedTuple):
    strike: Callable[[Subject, random.Random], AbstractContextManager[None]]
    ends_attempt: bool
    lasts_s: tuple[float, float]
    locally: int
    """How often it is drawn, against the others, for a local run and for one under Slurm."""

    on_slurm: int


def _send(run: Subject, dice: random.Random, targets: list[str], number: signal.Signals) -> None:
    target = dice.choice(targets)
    found = [run.launcher] if target == "launcher" else run.processes(target)
    with contextlib.suppress(psutil.NoSuchProcess):
        (found or run.processes("run"))[-dice.randrange(min(RANKS, len(found) or 1))].send_signal(
            number
        )


@contextmanager
def kill(run: Subject, dice: random.Random) -> Iterator[None]:
    _send(run, dice, ["train", "train", "run", *["launcher"] * (not run.on_slurm)], signal.SIGKILL)
    yield


@contextmanager
def freeze(run: Subject, dice: random.Random) -> Iterator[None]:
    _send(run, dice, ["train"], signal.SIGSTOP)
    yield


@contextmanager
def ask_to_stop(run: Subject, dice: random.Random) -> Iterator[None]:
    if run.on_slurm:
        cluster("login", "scancel", "--signal=URG", str(run.status().job_id))
    else:
        _send(
            run, dice, ["train", "run", "launcher"], dice.choice([signal.SIGTERM, signal.SIGUSR2])
        )
    yield


@contextmanager
def full_disk(run: Subject, dice: random.Random) -> Iterator[None]:
    filler = SMALL_DISK / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
    try:
        yield
    finally:
        filler.unlink()


@contextmanager
def read_only_disk(run: Subject, dice: random.Random) -> Iterator[None]:
    """Slurm itself fails a job whose log it can't open, so that one file stays writable."""
    path = str(run.folder.path)

    def change(mode: str) -> None:
        for top in (
            [path, "-maxdepth", "1"],
            [f"{path}/logs", f"{path}/checkpoints", f"{path}/data"],
        ):
            words = ["find", *top, "!", "-name", "job.log", "-exec", "chmod", mode, "{}", "+"]
            subprocess.run(words, capture_output=True)

    change("a-w")
    try:
        yield
    finally:
        change("u+w")


@contextmanager
def data_away(run: Subject, dice: random.Random) -> Iterator[None]:
    """The whole set goes, or one class, or a few files."""
    images, away = run.scratch / "images", run.scratch / "away"
    choices = [[images], [dice.choice(sorted(images.iterdir()))]]
    choices.append(dice.sample(sorted(images.glob("*/*")), 20))
    moves = [(path, away / str(number)) for number, path in enumerate(dice.choice(choices))]
    away.mkdir(exist_ok=True)
    for path, hidden in moves:
        path.rename(hidden)
    try:
        yield
    finally:
        for path, hidden in moves:
            hidden.rename(path)


def _on_the_cluster(broken: str, mended: str) -> Callable[..., AbstractContextManager[None]]:
    @contextmanager
    def strike(run: Subject, dice: random.Random) -> Iterator[None]:
        node = f"{CLUSTER}{dice.randint(1, RANKS)}"
        cluster(*broken.format(node).split())
        try:
            yield
        finally:
            cluster(*mended.format(node).split())

    return strike


@contextmanager
def preemption(run: Subject, dice: random.Random) -> Iterator[None]:
    options = ["--partition=high", "--nodes=2", "--exclusive", f"--output={os.devnull}"]
    cluster("login", "sbatch", *options, "--chdir=/", "--wrap=true")
    yield


BRIEF = (0.3, 1.0)
FAULTS = {
    "kill": Fault(kill, True, (0, 0), 5, 2),
    "freeze": Fault(freeze, True, (0, 0), 2, 1),
    "signal": Fault(ask_to_stop, True, (0, 0), 4, 2),
    "full disk": Fault(full_disk, False, BRIEF, 30, 2),
    "read-only disk": Fault(read_only_disk, False, BRIEF, 28, 2),
    "data away": Fault(data_away, False, BRIEF, 31, 2),
    "cut link": Fault(_on_the_cluster("link cut", "link whole"), False, (1, 3 * STALL_S), 0, 2),
    "slow link": Fault(_on_the_cluster("link slow", "link whole"), False, (2, 5), 0, 2),
    "stopped controller": Fault(
        _on_the_cluster("controller stop", "controller start"), False, (2, 8), 0, 2
    ),
    "lost node": Fault(_on_the_cluster("crash {}", "boot {}"), True, (1, 20), 0, 2),
    "preemption": Fault(preemption, True, (0, 0), 0, 2),
}  # fmt: skip
