"""What a long history, many classes, many runs and large photos cost in time and memory.

python -m benchmarks.growth
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import images
from benchmarks.measuring import heading, row

SMALL = ["simclr.yaml", "train.device=cpu", "eval.enabled=false", "log.report=false"]

MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""A small process starts each command, because a child's peak memory includes its parent's."""


def cost(*words: str) -> tuple[str, str]:
    """Return a command's time, and the peak memory of its largest process."""
    began = time.monotonic()
    peak_kb = subprocess.check_output(
        [sys.executable, "-c", MEASURED, sys.executable, "-m", "hpc", *words]
    )
    return f"{time.monotonic() - began:.1f} s", f"{int(peak_kb) / 1000:,.0f} MB"


def long_history(lines: int) -> None:
    shutil.rmtree("run", ignore_errors=True)
    cost("train", *SMALL, "train.steps=2", "run.dir=run")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    # The steps count up to the checkpoint's, so that resuming keeps them all.
    with Path("run/metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(last | {"step": step}) + "\n" for step in range(3 - lines, 3))
    row(f"resuming, {lines:,} lines", *cost("train", "run", "train.steps=3", "--force"))
    row(f"report, {lines:,} lines", *cost("report", "run"))


def many_classes() -> None:
    random = np.random.default_rng(0)
    for name, count in (("train", 100_000), ("val", 2000)):
        pixels = random.integers(0, 255, (count, 8, 8), np.uint8)
        np.savez(f"{name}.npz", images=pixels, labels=np.arange(count))
    words = ["data.path=train.npz", "data.val_path=val.npz", "eval.bank_size=10000"]
    row("evaluate, 100,000 classes", *cost("evaluate", "run", *words))


def many_runs() -> None:
    but_the_code = shutil.ignore_patterns("code*")
    for number in range(2000):
        shutil.copytree("run", f"sweep/{number}", ignore=but_the_code, copy_function=os.link)
    row("status, 2,000 runs", *cost("status", "sweep"))


def large_photos() -> None:
    images.jpegs(Path("large"), 64, 6000, 4000, different=2)
    words = ["data.path=large", "train.batch_size=64", "train.steps=1", "run.dir=large-run"]
    row("a step on 64 photos of 24 MP", *cost("train", *SMALL, *words))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["SIMCLR_HPC_CACHE"] = scratch
        heading("command", "time", "memory")
        long_history(1_000_000)
        long_history(1000)
        many_classes()
        many_runs()
        large_photos()


if __name__ == "__main__":
    main()
