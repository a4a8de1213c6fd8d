"""Run us, lightly and a plain torchvision script in turn, and print the ratios of their speeds.

python -m benchmarks.peers [--photos FOLDER] [--rounds 3] [--ranks 1] [--backend auto]
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks import images, machine, rivals
from benchmarks.measuring import apart, heading, row, spread, steady_rate
from hpc.settings import recipe
from pipelines.rendering.backends import BACKENDS
from tests import forked
from tests.driver import metrics
from train.data.sets import Data
from train.distributed import world

WARM_UP_STEPS = 20
QUIET = ["eval.enabled=false", "log.report=false", "log.trackers=[]"]


def rate(who: str, words: list[str], training: bool) -> float:
    """Return images a second."""
    settings = recipe.load(words[0], words[1:])
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        data = Data.open(settings, scoring=False, device=ranks.device)
        if who == "ours":
            loader = data.loader(data.train, ranks.device, ranks.threads)
            work = loader.training(data.plan(), itertools.count(), ranks.rank, ranks.size)
        else:
            work = (rivals.steps if training else rivals.batches)(who, data, ranks)
        warm_up = max(WARM_UP_STEPS if training else 8, 3 * ranks.threads)
        with contextlib.closing(work):
            return settings.train.batch_size * steady_rate(work, ranks.threads, warm_up)


def our_training(words: list[str], steps: int, ranks: int) -> float:
    """The real trainer, with its logging and its checks, timed by its own metrics."""
    with tempfile.TemporaryDirectory() as folder:
        length = [f"train.steps={WARM_UP_STEPS + steps}", f"run.dir={folder}/run"]
        forked.hpc("train", *words, *length, ranks=ranks)
        timed = [line for line in metrics(f"{folder}/run") if line["step"] > WARM_UP_STEPS]
    return statistics.harmonic_mean(line["images_per_s"] for line in timed)


def compare(title: str, words: list[str], args: argparse.Namespace, steps: int = 0) -> None:
    """Time the loaders alone, or with `steps` the whole training."""
    training = steps > 0
    words = [*words, *QUIET, f"data.backend={args.backend}"]
    names = ["ours", "plain"] + ["lightly"] * bool(importlib.util.find_spec("lightly"))
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(args.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if training and name == "ours":
                rates[name].append(our_training(words, steps, args.ranks))
            else:
                rates[name].append(apart(rate, name, words, training, ranks=args.ranks))

    def beside(name: str) -> tuple[str, str]:
        if name not in rates:
            return "not installed", ""
        ratios = [ours / theirs for ours, theirs in zip(rates["ours"], rates[name], strict=True)]
        return f"{statistics.median(rates[name]):,.0f}", spread(ratios)

    row(title, f"{statistics.median(rates['ours']):,.0f}", *beside("lightly"), *beside("plain"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--photos", type=Path, help="JPEG files to use in place of made-up ones")
    args = parser.parse_args()

    # Spinning threads would take a quarter of the others' speed from their workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    with tempfile.TemporaryDirectory() as scratch:
        small = ["simclr-cifar10.yaml", f"data.path={images.cifar(Path(scratch, 'small'), 5000)}"]
        photos = args.photos or images.jpegs(Path(scratch, "large"), 2000)
        large = ["simclr-imagenet.yaml", f"data.path={photos.resolve()}"]
        print(machine.describe())
        heading("images a second", "ours", "lightly", "ratio", "plain", "ratio")
        compare("loader, 32 px", [*small, "train.batch_size=256"], args)
        compare("loader, 224 px", [*large, "train.batch_size=32"], args)
        compare("training, the demo", ["simclr.yaml"], args, steps=120)
        if torch.cuda.is_available():
            batch = f"train.batch_size={64 * args.ranks}"
            compare("training, ResNet-50 at 224 px", [*large, batch], args, steps=100)


if __name__ == "__main__":
    main()
