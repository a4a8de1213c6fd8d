"""The opencv loader: its gain from a second core, its cost to the training thread, and its memory.

python -m benchmarks.loader [--photos FOLDER] [--rounds 3]
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import images, machine
from benchmarks.measuring import apart, heading, per_second, row, spread, steady_rate
from pipelines.config import ViewsConfig
from pipelines.loader import Batch, Loader
from pipelines.plan import Plan
from pipelines.reading.sources import open_source
from pipelines.rendering.opencv import workers

ARITHMETIC = "import numpy; a = numpy.ones((200, 200)); [(a @ a)[0, 0] for _ in range(5000)]"
"""Work that shares nothing, to show what a second core of this machine can give at best."""


def batches(path: Path, size: int, batch: int, cores: int, backend: str) -> Iterator[Batch]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    source = open_source(path, "train")
    config = ViewsConfig(size=size, blur_probability=0.5 * (size > 32))
    loader = Loader(
        source=source, config=config, backend=backend, device=torch.device("cpu"), threads=cores
    )
    return loader.training(
        Plan(seed=0, images=len(source), batch_size=batch), itertools.count(), 0, 1
    )


def rate(path: Path, size: int, batch: int, cores: int) -> float:
    return batch * steady_rate(batches(path, size, batch, cores, "opencv"), 1, 8, seconds=5)


def arithmetic_rate(cores: int) -> float:
    began, env = time.monotonic(), os.environ | {"OMP_NUM_THREADS": "1"}
    for each in [
        subprocess.Popen([sys.executable, "-c", ARITHMETIC], env=env) for _ in range(cores)
    ]:
        each.wait()
    return cores / (time.monotonic() - began)


def share_waiting(path: Path, in_threads: bool) -> float:
    """Return how much of its time a loop of tiny torch calls waits, beside one busy worker."""

    def in_this_thread(
        out: np.ndarray, function: Callable[..., None], columns: Sequence[workers.Column]
    ) -> None:
        for own, *arguments in zip(out, *columns, strict=True):
            function(*arguments, out=own)

    def drain() -> None:
        for _ in batches(path, 224, 32, 1, "opencv"):  # That binds this thread to the first core.
            if done.is_set():
                break
            going.set()

    if in_threads:
        workers._ask = in_this_thread
    torch.set_num_threads(1)
    tensor, going, done = torch.zeros(1), threading.Event(), threading.Event()
    calls = map(tensor.add_, itertools.repeat(1))
    (thread := threading.Thread(target=drain)).start()
    going.wait()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[1:])
    began_s, ran_s = time.monotonic(), time.thread_time()
    steady_rate(calls, 250, 1000, seconds=4)
    running = (time.thread_time() - ran_s) / (time.monotonic() - began_s)
    done.set()
    thread.join()
    return 1 - running


def peak_mb(path: Path, batch: int, backend: str) -> float:
    """Return the most memory that the loader and its workers add while rendering 256 photos."""

    def now() -> int:
        family = [psutil.Process(), *psutil.Process().children()]
        return sum((memory := each.memory_info()).rss - memory.shared for each in family)

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(now())

    seen, done = [now()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    with contextlib.closing(batches(path, 224, batch, 2, backend)) as work:
        per_second(work, 256 // batch, warm_up=0)
    done.set()
    return (max(seen) - seen[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=Path, help="JPEG files to use in place of made-up ones")
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    rounds = range(args.rounds)

    with tempfile.TemporaryDirectory() as scratch:
        small = images.cifar(Path(scratch, "small"), 5000)
        photos = (args.photos or images.jpegs(Path(scratch, "photos"), 2000)).resolve()
        print(machine.describe())
        heading("two cores against one", "ratio")
        for title, work in {
            "loader, 224 px": lambda cores: apart(rate, photos, 224, 32, cores),
            "loader, 32 px": lambda cores: apart(rate, small, 32, 256, cores),
            "independent arithmetic": arithmetic_rate,
        }.items():
            row(title, spread([work(2) / work(1) for _ in rounds]))

        heading("views are rendered in", "share of its time that the training thread waits")
        for title, in_threads in {"a process": False, "a thread": True}.items():
            row(title, spread([apart(share_waiting, photos, in_threads) for _ in rounds], ".0%"))

        large = images.jpegs(Path(scratch, "large"), 256, 6000, 4000, different=1)
        heading("24 MP photos, peak MB", "batch 32", "batch 256")
        for backend in ("opencv", "dali"):
            row(backend, *(f"{apart(peak_mb, large, size, backend):,.0f}" for size in (32, 256)))


if __name__ == "__main__":
    main()
