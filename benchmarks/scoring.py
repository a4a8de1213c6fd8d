"""How the time and the memory of scoring grow with a set: python -m benchmarks.scoring"""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.growth import cost
from benchmarks.measuring import heading, row

MODEL = ["simclr.yaml", "train.device=cpu", "model.strides=[2,2,1,1]"]


def classes(count: int) -> list[str]:
    random = np.random.default_rng(0)
    pixels = random.integers(0, 255, (count, 28, 28), np.uint8)
    np.savez(f"{count}.npz", images=pixels, labels=np.arange(count) % 10)
    return [f"data.path={count}.npz", "data.val_fraction=0.2"]


def masks(count: int) -> list[str]:
    """Each image has 256 patches, so 391 of them fill `eval.bank_patches`."""
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path(f"{count}/{folder}").mkdir(parents=True)
    for number in range(count):
        mask = random.integers(0, 10, (8, 8), np.uint8).repeat(32, 0).repeat(32, 1)
        Image.fromarray(mask).save(f"{count}/masks/{number}.png")
        Image.fromarray(25 * mask).save(f"{count}/images/{number}.jpg")
    return [f"data.path={count}", "data.masks=masks", "data.val_fraction=0.5", "views.size=64"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SIMCLR_HPC_CACHE"] = scratch
        heading("`evaluate` on", "time", "memory")
        for make, counts in ((classes, (5000, 50_000)), (masks, (800, 8000))):
            for count in counts:
                title = f"{count:,} images with {make.__name__}"
                row(title, *cost("evaluate", *MODEL, *make(count)))


if __name__ == "__main__":
    main()
