"""Time and memory for listing a large data set, and for a rank's start once it is listed.

python -m benchmarks.scale
"""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks import images
from benchmarks.measuring import apart, heading, peak_growth_mb, row
from pipelines.config import ViewsConfig
from pipelines.loader import Loader
from pipelines.plan import Plan
from pipelines.reading.sources import open_source

CLASSES = 1000


def class_folders(folder: Path, count: int, originals: list[Path]) -> Path:
    """Named as ImageNet's files are."""
    for label in range(CLASSES):
        (own := folder / f"n{label:08d}").mkdir(parents=True)
        for number in range(count // CLASSES):
            (own / f"{own.name}_{number}.JPEG").hardlink_to(originals[number % len(originals)])
    return folder


def repeated(folder: Path, times: int) -> Path:
    lines = "".join(f"{f.relative_to(folder)},{f.parent.name}\n" for f in folder.glob("*/*"))
    with (file := folder / "list.csv").open("w") as output:
        output.writelines([lines] * times)
    return file


def listing(path: Path) -> tuple[float, float]:
    began = time.monotonic()
    return peak_growth_mb(lambda: open_source(path, "train")), time.monotonic() - began


def start(path: Path) -> tuple[float, float]:
    """One rank of 16 gets its first batch. With the epoch's end, it also shuffles a second time."""
    took_s = []

    def work() -> None:
        began, source = time.monotonic(), open_source(path, "train")
        plan = Plan(seed=0, images=len(source), batch_size=4096)
        views, cpu = ViewsConfig(size=32), torch.device("cpu")
        loader = Loader(source=source, config=views, backend="dali", device=cpu, threads=2)
        steps = range(plan.steps_per_epoch - 10, plan.steps_per_epoch + 10)
        took_s.extend(time.monotonic() - began for _ in loader.training(plan, steps, 3, 16))

    return peak_growth_mb(work), took_s[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        originals = list(images.jpegs(scratch / "originals", 100, 32, 32).glob("*/*"))

        def measure(title: str, path: Path) -> None:
            found = [apart(each, path, SIMCLR_HPC_CACHE=name) for each in (listing, start)]
            size = max(file.stat().st_size for file in scratch.glob("indexes/*")) / 1e6
            row(title, *(f"{took_s:.1f} s, {mb:.0f} MB" for mb, took_s in found), f"{size:.0f} MB")

        heading("images", "listing, once", "a rank's first batch", "the index")
        for count in (100_000, 1_000_000):
            folder = class_folders(scratch / str(count), count, originals)
            measure(f"{count:,} in folders", folder)
        measure("10,000,000 in a list", repeated(folder, 10))


if __name__ == "__main__":
    main()
