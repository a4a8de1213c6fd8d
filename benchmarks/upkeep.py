"""What a real run spends beside learning: on its start, on upkeep, and in memory over time.

python -m benchmarks.upkeep [--steps 5000] [key=value ...]
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import heading, row, spread
from tests.driver import altered_code, hpc, metrics, run

RUN = ["simclr.yaml", "cluster.launcher=local", "cluster.tasks_per_node=1", "eval.enabled=false"]
RUN += ["log.report=false", "checkpoint.every_minutes=1"]
READINGS = 10
IMPORTS = {
    "torch": "torch",
    "torch and torch._dynamo, which DDP loads": "torch._dynamo",
}

PROBE = """
import json, threading, psutil
from train.learning.learner import Learner

def _background_s():
    ours = {t.native_id for t in threading.enumerate()[1:] if not t.name.startswith(_LOADER)}
    threads = [t for t in psutil.Process().threads() if t.id in ours]
    above = [p.cpu_times() for p in psutil.Process().parents()[:2]]
    return sum(t.user_time + t.system_time for t in threads) + sum(p.user + p.system for p in above)

def _learn(self, *arguments, learn=Learner.learn):
    began = time.time()
    figures = learn(self, *arguments)
    _learning_s[0] += time.time() - began
    if self.step == 1 or self.step % int(os.environ["EVERY"]) == 0:
        reading = self.step, time.time(), _learning_s[0], _background_s()
        with open("readings", "a") as file:
            print(json.dumps([*reading, psutil.Process().memory_info().rss]), file=file)
    return figures

_learning_s, _LOADER, Learner.learn = [0], ("orders", "reader", "worker", "Dummy"), _learn
"""
"""Added to the trainer. Above it are its supervisor and the launcher."""


def train(name: str, steps: int, overrides: list[str], env: dict[str, str]) -> list[list[float]]:
    Path("readings").write_text("")
    env = env | {"EVERY": str(max(1, steps // READINGS))}
    hpc("submit", *RUN, *overrides, f"train.steps={steps}", f"run.dir={name}", env=env, timeout=1e5)
    return [json.loads(line) for line in Path("readings").read_text().splitlines()]


def seconds_to_import(modules: str) -> float:
    began = time.time()
    run([sys.executable, "-c", f"import os, {modules}; os._exit(0)"])
    return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    env = altered_code("code", PROBE)

    heading("measure", "result")
    starts: list[float] = []
    beyond: dict[str, list[float]] = {name: [] for name in IMPORTS}
    for number in range(5):
        began = time.time()
        starts.append(train(f"start-{number}", 1, args.overrides, env)[0][1] - began)
        for name, modules in IMPORTS.items():
            beyond[name].append(starts[-1] - seconds_to_import(modules))
    row("from the command to the end of step 1, s", spread(starts, ".1f"))
    for name, seconds in beyond.items():
        row(f"the same, beyond importing {name}", spread(seconds, ".1f"))

    _, first, *_, last = readings = train("long", args.steps, args.overrides, env)
    _, wall_s, learning_s, background_s, _ = (b - a for a, b in zip(first, last, strict=True))
    lines = [line for line in metrics("long") if line["step"] > first[0]]
    waiting = sum(n["data_wait_fraction"] * n["step_s"] for n in lines) / sum(
        n["step_s"] for n in lines
    )
    row("a step", f"{1000 * wall_s / (last[0] - first[0]):.0f} ms")
    row("upkeep in the loop", f"{1 - learning_s / wall_s - waiting:.1%} of the time")
    row("upkeep in other threads and processes", f"{background_s / wall_s:.1%} of one core")
    row("memory at each tenth, MB", ", ".join(f"{each[-1] / 1e6:.0f}" for each in readings[1:]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
