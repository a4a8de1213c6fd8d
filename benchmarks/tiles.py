"""Read random tiles of slides beside a DataLoader on OpenSlide, and measure a rank's memory.

python -m benchmarks.tiles [--slide FILE] [--rounds 3]
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tifffile
import torch
from PIL import Image

from benchmarks.measuring import apart, spread
from hpc.settings import recipe
from pipelines.reading.reader import Piece, Reader
from train.data.sets import Data

SIDE, STORED, TILE, BATCH, SECONDS = 20_000, 512, 256, 64, 6
CORES = len(os.sched_getaffinity(0))


def write_slide(path: Path, side: int) -> None:
    """A disc of textured fields lies on glass, in JPEG tiles, with levels of 1/4 and 1/16."""
    import imagecodecs

    random, count = np.random.default_rng(0), -(-side // STORED)
    blots = (Image.fromarray(random.integers(60, 220, (48, 48, 3), np.uint8)) for _ in range(16))
    fields = [np.asarray(each.resize((STORED, STORED), Image.Resampling.BICUBIC)) for each in blots]
    fields.append(np.full_like(fields[0], 243))
    y, x = np.indices((count, count)) - count / 2
    chosen = np.where(np.hypot(y, x) < count / 4, random.integers(0, 16, y.shape), 16)
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        options = {"dtype": "u1", "compression": "jpeg", "photometric": "ycbcr", "metadata": None}
        for factor in (1, 4, 16):
            stored = STORED // factor
            encoded = [imagecodecs.jpeg8_encode(x[::factor, ::factor].copy(), 85) for x in fields]
            shape = {"shape": (side // factor, side // factor, 3), "tile": (stored, stored)}
            tiles = (encoded[each] for each in chosen.flat)
            file.write(tiles, subfiletype=int(factor > 1), **shape, **options)


def opened(folder: Path) -> Data:
    words = [f"data.path={folder}", f"data.tile_size={TILE}", f"train.batch_size={BATCH}"]
    return Data.open(recipe.load("simclr-imagenet.yaml", words), scoring=False)


class ByOpenSlide(torch.utils.data.Dataset[Any]):
    """The usual way: each worker keeps its slides open. It gets the same tiles' places for free."""

    def __init__(self, data: Data) -> None:
        source: Any = data.train
        cells = map(source.cell, range(len(source)))
        self._places = [
            (source.scene(x.file).paths[0], *x.grid.corner(x.row, x.column)) for x in cells
        ]
        self._slides: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Any:
        import openslide

        path, x, y = self._places[index]
        slide = self._slides[path] = self._slides.get(path) or openslide.OpenSlide(path)
        down, across = torch.randint(-TILE // 2, TILE // 2, [2]).tolist()
        return np.array(slide.read_region((x + across, y + down), 0, (TILE, TILE)).convert("RGB"))


def batches(who: str, data: Data) -> Iterator[Any]:
    if who == "OpenSlide":
        options = {"shuffle": True, "num_workers": CORES, "persistent_workers": True}
        loader = torch.utils.data.DataLoader(ByOpenSlide(data), BATCH, **options)
        return itertools.chain.from_iterable(itertools.repeat(loader))
    plan = data.plan()
    wanted = ((Piece(step, 0, True), plan.batch(step)) for step in itertools.count())
    return Reader(data.train, plan=plan).ahead(wanted)


def rate(who: str, folder: Path) -> float:
    coming, count = batches(who, opened(folder)), 0
    for _ in range(8):
        next(coming)
    began = time.monotonic()
    while time.monotonic() - began < SECONDS:
        count += BATCH * bool(next(coming) is not None)
    return count / (time.monotonic() - began)


def memory(folder: Path) -> tuple[int, float, float]:
    """Return the tiles, the seconds to find them, and the peak of a rank with its workers in MB."""
    began, own, peak = time.monotonic(), psutil.Process(), 0
    data = opened(folder)
    opening_s, loader = (
        time.monotonic() - began,
        data.loader(data.train, torch.device("cpu"), CORES),
    )
    with contextlib.closing(loader.training(data.plan(), range(60), 0, 1)) as coming:
        for _ in coming:
            peak = max(peak, sum(each.memory_info().rss for each in (own, *own.children())))
    return len(data.train), opening_s, peak / 1e6


def copies(slide: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.tif").symlink_to(slide)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide", type=Path, help="a slide to time, in place of a made-up one")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        os.environ["SIMCLR_HPC_CACHE"] = str(top / "cache")
        write_slide(usual := top / "usual.tif", SIDE)
        write_slide(large := top / "large.tif", round(SIDE * 10**0.5))
        timed = copies((args.slide or usual).absolute(), top / "timed", 16)
        rates = np.array([
            [apart(rate, who, timed) for who in ("ours", "OpenSlide")] for _ in range(args.rounds)
        ])  # fmt: skip
        print(f"tiles a second on {CORES} cores: ours {spread(rates[:, 0])}, ", end="")
        print(f"OpenSlide {spread(rates[:, 1])}, ratio {spread(rates[:, 0] / rates[:, 1])}")
        sets = {"16 slides": (usual, 16), "160 slides": (usual, 160), "16 of 10x": (large, 16)}
        for title, (slide, count) in sets.items():
            tiles, opening_s, peak = apart(memory, copies(slide, top / title, count))
            print(f"{title}: {tiles:,} tiles, found in {opening_s:.0f} s, and {peak:,.0f} MB")


if __name__ == "__main__":
    main()
