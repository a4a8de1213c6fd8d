"""The time from a request to stop until ResNet-50's checkpoint is on disk.

python -m benchmarks.time_to_save
"""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpc.process.polling import wait_until
from hpc.storage.runfolder import RunFolder

REPEATS = 5
WORDS = ["simclr.yaml", "cluster.launcher=local", "train.device=cpu", "eval.enabled=false"]
WORDS += ["model={backbone: resnet50, head_layers: 3, head_out: 128}", "optim.name=lars"]
WORDS += ["train.batch_size=8", "views.size=64"]


def seconds_to_save(folder: RunFolder) -> float:
    before, logged = folder.saved_steps(), len(folder.recent_metrics())
    command = [sys.executable, "-m", "hpc.submit", *WORDS, f"run.dir={folder.path}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        wait_until(lambda: len(folder.recent_metrics()) > logged, 300)
        time.sleep(3 + random.random())
        sent = time.monotonic()
        run.send_signal(signal.SIGTERM)
        wait_until(lambda: folder.saved_steps()[-1:] != before[-1:], 300, every_s=0.02)
        return time.monotonic() - sent


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        times = [seconds_to_save(folder) for _ in range(REPEATS)]
        step_s = statistics.median(line["step_s"] for line in folder.recent_metrics())
        size = folder.checkpoint(folder.saved_steps()[-1]).stat().st_size
    print(
        f"From signal to saved: {statistics.median(times):.1f} s ({min(times):.1f} to "
        f"{max(times):.1f}), with steps of {step_s:.1f} s and a checkpoint of {size / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    main()
