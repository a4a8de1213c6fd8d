"""Kill, freeze and signal one run at random moments, and compare it with an unbroken run.

python -m benchmarks.chaos [--faults 50] [--seed 0]
python -m benchmarks.chaos --time-to-save
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from hpc.state import live_status
from hpc.storage.runfolder import RunFolder

RANKS = 3
"""With two, the order in which gradients are summed could not matter."""

STEPS_PER_FAULT = 12
LOCAL = ["simclr.yaml", "cluster.launcher=local", "train.device=cpu", "eval.enabled=false"]
SMALL = [f"cluster.tasks_per_node={RANKS}", "views.size=8", "checkpoint.every_steps=2"]
PATIENT = ["watchdog.stall_s=4", "cluster.max_restarts=99"]

FAULTS = [
    ("trainer", signal.SIGKILL),
    ("trainer", signal.SIGKILL),
    ("trainer", signal.SIGSTOP),
    ("trainer", signal.SIGTERM),
    ("supervisor", signal.SIGKILL),
    ("supervisor", signal.SIGUSR2),
    ("launcher", signal.SIGKILL),
    ("launcher", signal.SIGINT),
]
MOMENTS = ["start-up", "step", "step", "save", "save"]


class Run:
    def __init__(self, path: Path, overrides: list[str]) -> None:
        self.folder = RunFolder(path)
        self._command = [sys.executable, "-m", "hpc.submit", *LOCAL, *overrides, f"run.dir={path}"]
        self.start()

    def start(self) -> None:
        quiet = subprocess.DEVNULL
        self.launcher = psutil.Popen(self._command, stdin=quiet, stdout=quiet, stderr=quiet)

    def wait(self, condition: Callable[[], object], poll_s: float = 0.02) -> None:
        """Wait for a condition, and submit again whenever the run has stopped, as a user would."""
        while not condition():
            if (exit_status := self.launcher.poll()) is not None:
                if exit_status not in (75, -signal.SIGKILL):
                    sys.exit(f"The run ended early: {live_status.read(self.folder)[0]}")
                self.start()
            time.sleep(poll_s)

    def trainers(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [each for each in self.launcher.children(True) if "train" in each.cmdline()]
        return []

    def is_training(self) -> bool:
        status = self.folder.status()
        log = self.folder.attempt(status.attempt).log(0)
        began = status.launch and log.exists() and "Training" in log.read_text()
        return bool(began) and self.folder.metrics.exists() and self._has_new_steps(log)

    def _has_new_steps(self, log: Path) -> bool:
        return self.folder.metrics.stat().st_mtime > log.stat().st_mtime + 0.1

    def is_saving(self) -> bool:
        return any(self.folder.checkpoints.glob(".*.partial"))


def strike(run: Run, dice: random.Random) -> str:
    (target, number), moment = dice.choice(FAULTS), dice.choice(MOMENTS)
    rank, delay = dice.randrange(RANKS), dice.random()
    run.wait(lambda: len(run.trainers()) == RANKS)
    attempt = run.folder.status().attempt
    if moment == "start-up":
        time.sleep(5 * delay)
    else:
        run.wait(run.is_training)
        time.sleep(delay / 2)
    trainer = run.trainers()[0 if moment == "save" else rank]  # Rank 0 is the one that writes.
    victim = {"trainer": trainer, "supervisor": trainer.parent(), "launcher": run.launcher}[target]
    if moment == "save":
        run.wait(run.is_saving, poll_s=0)
    victim.send_signal(number)
    run.wait(lambda: run.folder.status().attempt > attempt)
    return f"{number.name} to a {target} during {moment}"


def chaos(faults: int, seed: int, scratch: Path) -> None:
    steps = STEPS_PER_FAULT * faults + 50
    settings = [*SMALL, *PATIENT, f"train.steps={steps}"]
    unbroken = Run(scratch / "unbroken", settings)
    unbroken.launcher.wait()

    # A rank that is frozen while it starts is timed by startup_s.
    run, dice, done = (
        Run(scratch / "run", [*settings, "watchdog.startup_s=20"]),
        random.Random(seed),
        Counter[str](),
    )
    for number in range(1, faults + 1):
        what = strike(run, dice)
        done[what.partition(" during ")[2]] += 1
        print(f"{number:3} {what}; saved steps {run.folder.saved_steps()}", flush=True)
    run.wait(lambda: run.launcher.poll() == 0)

    ours, theirs = (
        torch.load(r.folder.checkpoint(steps), weights_only=True) for r in (run, unbroken)
    )
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    logged = [line.split(",")[0] for line in run.folder.metrics.read_text().splitlines()]
    assert logged == [f'{{"step": {step}' for step in range(1, steps + 1)]
    print(f"After {faults} faults ({dict(done)}), the weights are bit-identical at step {steps}.")


def time_to_save(scratch: Path, repeats: int = 5) -> None:
    settings = ["model={backbone: resnet50, head_layers: 3, head_out: 128}", "optim.name=lars"]
    run, times = Run(scratch / "run", [*settings, "train.batch_size=8", "views.size=64"]), []
    for _ in range(repeats):
        run.wait(run.is_training)
        time.sleep(3 + random.random())
        before, sent = run.folder.saved_steps(), time.monotonic()
        run.trainers()[-1].parent().send_signal(signal.SIGTERM)
        run.wait(lambda before=before: run.folder.saved_steps()[-1:] != before[-1:])
        times.append(time.monotonic() - sent)
        run.launcher.wait()
        if len(times) < repeats:
            run.start()
            run.wait(lambda: run.folder.status().attempt > len(times))
    step_s = statistics.median(line["step_s"] for line in run.folder.recent_metrics())
    size = run.folder.checkpoint(run.folder.saved_steps()[-1]).stat().st_size
    print(
        f"From signal to saved: {statistics.median(times):.1f} s ({min(times):.1f} to "
        f"{max(times):.1f}), with steps of {step_s:.1f} s and a checkpoint of {size / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-to-save", action="store_true", help="time a stop of ResNet-50")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        if args.time_to_save:
            time_to_save(Path(folder))
        else:
            chaos(args.faults, args.seed, Path(folder))
