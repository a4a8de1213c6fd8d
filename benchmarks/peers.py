"""Run us, albumentations, lightly and a plain torchvision script in turn, and compare the speeds.

python -m benchmarks.peers [--photos FOLDER] [--rounds 3] [--ranks 1] [--backend auto] [--one-core]
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import images, machine, rivals
from benchmarks.measuring import apart, heading, per_second, row, spread, steady_rate
from hpc.settings import recipe
from pipelines.rendering.backends import BACKENDS
from tests import forked
from tests.driver import metrics
from train.data.sets import Data
from train.distributed import world

NAMES = ["ours", *rivals.RIVALS]
NO_WORKER = "albumentations, no worker"
"""It saves passing the views on, but can't load a batch while the model trains."""

WARM_UP_STEPS = 20
QUIET = ["eval.enabled=false", "log.report=false", "log.trackers=[]"]


@contextlib.contextmanager
def opened(words: list[str]) -> Iterator[tuple[Data, world.World]]:
    settings = recipe.load(words[0], [*words[1:], *QUIET])
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        yield Data.open(settings, scoring=False, device=ranks.device), ranks


def batches(who: str, data: Data, ranks: world.World, workers: int) -> Iterator[object]:
    if who != "ours":
        return rivals.loaded(who, data, ranks, workers)
    loader = data.loader(data.train, ranks.device, workers)
    return loader.training(data.plan(), itertools.count(), ranks.rank, ranks.size)


def rate(who: str, words: list[str], training: bool) -> float:
    """Return images a second."""
    with opened(words) as (data, ranks):
        threads = ranks.threads
        work = rivals.steps(who, data, ranks) if training else batches(who, data, ranks, threads)
        warm_up = max(WARM_UP_STEPS if training else 8, 3 * threads)
        with contextlib.closing(work):
            return data.recipe.train.batch_size * steady_rate(work, threads, warm_up)


def rate_on_one_core(who: str, words: list[str], workers: int) -> float:
    """Return a loader's images for each second of CPU time, with that of its workers."""

    def spent_s() -> float:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(each.cpu_times()[:2]) for each in family)

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with opened([*words, "train.device=cpu"]) as (data, ranks):
        torch.set_num_threads(1)
        with contextlib.closing(batches(who, data, ranks, workers)) as work:
            per_second(work, 8, warm_up=0)
            began_s, steps = spent_s(), 0
            while (seconds := spent_s() - began_s) < 8:
                per_second(work, 8, warm_up=0)
                steps += 8
        return data.recipe.train.batch_size * steps / seconds


def our_training(words: list[str], steps: int, ranks: int) -> float:
    """The real trainer, with its logging and its checks, timed by its own metrics."""
    with tempfile.TemporaryDirectory() as folder:
        length = [f"train.steps={WARM_UP_STEPS + steps}", f"run.dir={folder}/run"]
        forked.hpc("train", *words, *QUIET, *length, ranks=ranks)
        timed = [line for line in metrics(f"{folder}/run") if line["step"] > WARM_UP_STEPS]
    return statistics.harmonic_mean(line["images_per_s"] for line in timed)


def on_one_core(who: str, words: list[str]) -> float:
    name, workers = ("albumentations", 0) if who == NO_WORKER else (who, 1)
    return apart(rate_on_one_core, name, words, workers)


def loading(who: str, words: list[str], ranks: int) -> float:
    return apart(rate, who, words, False, ranks=ranks)


def training(who: str, words: list[str], ranks: int, steps: int) -> float:
    if who == "ours":
        return our_training(words, steps, ranks)
    return apart(rate, who, words, True, ranks=ranks)


def compare(title: str, measure: Callable[[str], float], names: list[str], rounds: int) -> None:
    """Measure all in turn. Print the median rates, and beside a peer's the ratio of ours to it."""
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(measure(name))
    ours, *peers = map(np.array, rates.values())
    cells = (f"{np.median(peer):,.0f}: {spread(list(ours / peer))}" for peer in peers)
    row(title, f"{np.median(ours):,.0f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--photos", type=Path, help="JPEG files to use in place of made-up ones")
    parser.add_argument("--one-core", action="store_true", help="print only the first table")
    args = parser.parse_args()

    # Spinning threads would take a quarter of the others' speed from their workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    with tempfile.TemporaryDirectory() as scratch:
        small = f"data.path={images.cifar(Path(scratch, 'small'), 5000)}"
        photos = (
            f"data.path={(args.photos or images.jpegs(Path(scratch, 'large'), 2000)).resolve()}"
        )
        backend = f"data.backend={args.backend}"
        loaders = {
            "loader, 32 px": ["simclr-cifar10.yaml", small, "train.batch_size=256"],
            "loader, 224 px": ["simclr-imagenet.yaml", photos, "train.batch_size=32"],
            "loader, DINOv2's crops": ["dinov2-imagenet.yaml", photos, "train.batch_size=32"],
        }
        print(machine.describe())
        print("After a peer's rate comes the ratio of ours to it.")
        heading("images a CPU second, on one core", *(names := [*NAMES, NO_WORKER]))
        for title, words in loaders.items():
            compare(title, partial(on_one_core, words=[*words, backend]), names, args.rounds)
        if args.one_core:
            return

        heading("images a second, on all cores", *NAMES)
        for title, words in loaders.items():
            measure = partial(loading, words=[*words, backend], ranks=args.ranks)
            compare(title, measure, NAMES, args.rounds)
        trainers = {"training, the demo": (["simclr.yaml"], 120)}
        if torch.cuda.is_available():
            words = ["simclr-imagenet.yaml", photos, f"train.batch_size={64 * args.ranks}"]
            trainers["training, ResNet-50 at 224 px"] = words, 100
        for title, (words, steps) in trainers.items():
            measure = partial(training, words=[*words, backend], ranks=args.ranks, steps=steps)
            compare(title, measure, NAMES, args.rounds)


if __name__ == "__main__":
    main()
