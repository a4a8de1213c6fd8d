"""Opens and reads for a batch, and the loader's rate when every read takes 5 ms longer.

python -m benchmarks.storage
"""

import itertools
import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import images
from benchmarks.measuring import apart, heading, per_second, row, spread
from hpc.settings import recipe
from pipelines.reading import packing
from pipelines.reading.sources import open_source
from train.data.sets import Data

DELAY_S, ROUNDS, WARM_UP_STEPS = 0.005, 5, 8


def load(words: list[str], steps: int, delay_s: float) -> tuple[float, int, int]:
    """Return batches a second, and the opens and reads of all that was read."""
    data = Data.open(recipe.load(words[0], words[1:]), scoring=False)
    opens, reads, real_open, real_read = itertools.count(), itertools.count(), os.open, os.pread

    def counted_open(*arguments: object) -> int:
        next(opens)
        return real_open(*arguments)

    def slow_read(*arguments: int) -> bytes:
        next(reads)
        if delay_s:
            time.sleep(delay_s)
        return real_read(*arguments)

    os.open, os.pread = counted_open, slow_read
    loader = data.loader(data.train, torch.device("cpu"), torch.get_num_threads())
    batches = loader.training(data.plan(), itertools.count(), 0, 1)
    per_second(batches, WARM_UP_STEPS, 0)
    opened, read = next(opens), next(reads)
    return per_second(batches, steps, 0), next(opens) - opened - 1, next(reads) - read - 1


def measure(title: str, words: list[str], steps: int) -> None:
    rounds = [[apart(load, words, steps, delay) for delay in (0, DELAY_S)] for _ in range(ROUNDS)]
    _, opens, reads = rounds[0][0]
    kept = [slow[0] / fast[0] for fast, slow in rounds]
    row(title, f"{opens / steps:.0f}", f"{reads / steps:.0f}", spread(kept, ".0%"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["SIMCLR_HPC_CACHE"] = name
        small, shards = images.jpegs(Path(name, "small"), 30_000, 32, 32), Path(name, "shards")
        packing.pack(open_source(small, "train"), shards, packing.Options(2000, None, 0))
        large = images.jpegs(Path(name, "large"), 2000)

        heading("source, batch", "opens", "reads", "rate kept at 5 ms a read")
        cifar = ["simclr-cifar10.yaml", "train.batch_size=256"]
        measure("32 px files, 256", [*cifar, f"data.path={small}"], 64)
        measure("32 px shards, 256", [*cifar, f"data.path={shards}"], 64)
        measure("the same in blocks", [*cifar, f"data.path={shards}", "data.shuffle=blocks"], 64)
        photos = ["simclr-imagenet.yaml", "train.batch_size=32", f"data.path={large}"]
        measure("500x375 files, 32", photos, 16)


if __name__ == "__main__":
    main()
