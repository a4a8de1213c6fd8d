"""Every self-supervised method's demo recipe, submitted as a user would, one after another.

python -m benchmarks.methods [METHOD ...] [key=value ...]

It fails if a method gains too little, or warns of a collapse.
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import heading, row
from tests.driver import hpc, metrics
from train.settings.config import METHODS

LEAST_GAIN = 0.05


def learns(name: str, overrides: list[str], folder: Path) -> bool:
    began = time.monotonic()
    output = hpc("submit", f"{name}.yaml", *overrides, f"run.dir={folder}", "--wait", timeout=3600)
    took_s, lines = time.monotonic() - began, metrics(folder)
    first, *_, last = (line for line in lines if "linear_top1" in line)
    health = [line for line in lines if "feature_spread" in line][-1]
    scores = (f"{first[key]:.1%} → {last[key]:.1%}" for key in ("linear_top1", "knn_top1"))
    signs = f"{health['effective_rank']:.0f}", f"{health['feature_spread']:.2f}"
    row(f"`{name}.yaml`", f"{last['step']:,}", *scores, *signs, f"{took_s:.0f} s")
    return last["linear_top1"] - first["linear_top1"] >= LEAST_GAIN and "collapsed" not in output


if __name__ == "__main__":
    overrides = [word for word in sys.argv[1:] if "=" in word]
    names = [word for word in sys.argv[1:] if "=" not in word]
    heading("recipe", "steps", "linear", "kNN", "effective rank", "spread", "time")
    with tempfile.TemporaryDirectory() as scratch:
        chosen = names or [name for name in METHODS if name not in ("supervised", "distill")]
        failed = [name for name in chosen if not learns(name, overrides, Path(scratch, name))]
    sys.exit(f"These did not learn: {', '.join(failed)}." if failed else 0)
