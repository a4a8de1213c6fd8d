"""The memory of each of 4 CPU ranks that train ViT-B/16 under DINOv2, beside the plan.

python -m benchmarks.sharding [key=value ...]

Every figure is the kernel's count of a process's private memory, on the rank that has the most. It
is counted from just before the model is built. For the first table, a tiny model has loaded the
libraries by then. This needs Linux, and 12 GB.
"""

import contextlib
import ctypes
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch

from benchmarks.measuring import apart, heading, peak_growth_mb, row
from hpc import cli
from hpc.settings import recipe
from hpc.storage import files
from tests import forked
from train import methods
from train.data.sets import Data
from train.distributed import world
from train.distributed.world import World
from train.evaluation import features
from train.learning.learner import Learner
from train.loop import Training
from train.network import Network
from train.planning import plan
from train.planning.choosing import Ranks
from train.settings.recipe import TrainingRecipe

RANKS = 4
RECIPE = "dinov2-imagenet.yaml"
MODEL = ["model.backbone=dinov2-base", "method.prototypes=16384", "data.path=demo"]
MODEL += ["views.size=112", "views.groups.local.size=48", "train.batch_size=16", "train.steps=1"]
MODEL += ["train.device=cpu", "eval.enabled=false", "eval.batch_size=8", "data.backend=opencv"]
MODEL += ["log.report=false", "log.trackers=[]"]

WAYS = {
    "DDP": ["train.shard=false", "train.recompute=false"],
    "sharded": ["train.shard=all", "train.recompute=false"],
    "sharded, recomputed": ["train.shard=all", "train.recompute=true"],
}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h


class Gauge:
    """Reads this process's private memory in MB, beyond what it had when the gauge was made."""

    def __init__(self) -> None:
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # Or malloc keeps what is freed.
            ctypes.CDLL(None).mallopt(option, 2**17)
        self._zero = 0.0
        self._zero = self.now()

    def now(self) -> float:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6 - self._zero

    def peak(self, work: Callable[[], object]) -> float:
        return self.now() + peak_growth_mb(work)


@contextlib.contextmanager
def warmed_up(words: list[str]) -> Iterator[tuple[Data, World]]:
    settings = recipe.load(RECIPE, words)
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        data = Data.open(settings, scoring=False)
        tiny = replace(data.recipe.model, vit_width=48, vit_depth=2, head_width=48, weights=None)
        take_a_step(Learner(replace(data.recipe, model=tiny), ranks), data.recipe)
        yield data, ranks


def take_a_step(student: Learner, settings: TrainingRecipe) -> None:
    images = settings.train.batch_size // RANKS
    groups = {
        name: torch.randn(images * views.per_image, *views.shape[::-1]).movedim(-1, 1)
        for name, views in settings.views.by_group().items()
    }
    student.learn(groups.pop("main"), torch.zeros(images, dtype=torch.long), 1e-4, groups)


def steps(words: list[str]) -> list[float]:
    """Return what is held after a step, with its gradients, and the peak of the second step."""
    with warmed_up(words) as (data, ranks):
        gauge = Gauge()
        step = partial(take_a_step, student := Learner(data.recipe, ranks), data.recipe)
        step()
        peak = gauge.peak(step)
        assert student.step == 2
        return np.max(ranks.from_all([gauge.now(), peak]), 0).tolist()


def planned(words: list[str]) -> float:
    found = plan.make(recipe.load(RECIPE, words), (), Ranks(RANKS, RANKS), on_gpu=False)
    (need,) = found.needs.values()
    return need.tensors / 1e6


def stages(words: list[str]) -> None:
    """Run `hpc train`, and have rank 0 write the peak of each stage to peaks.json."""
    peaks, build, train = {}, Network.__init__, Training.run

    def built(network: Network, *arguments: Any) -> None:
        nonlocal gauge
        gauge = Gauge()
        peaks["built, and loaded from the file"] = gauge.peak(partial(build, network, *arguments))

    def trained(run: Training) -> int:
        take_a_step(run.learner, run.recipe)
        peaks["between steps"] = gauge.now()
        network, images = run.learner.network, np.arange(32)
        score = partial(features.compute, network, run.recipe, run.data.train, images, run.world)
        peaks.update(scored=gauge.peak(score), saved=gauge.peak(run.saver.save_now))
        everyones = run.world.from_all(peaks)
        if run.world.rank == 0:
            most = {name: max(each[name] for each in everyones) for name in peaks}
            files.write_json(Path("peaks.json"), most)
        return train(run)

    gauge, Network.__init__, Training.run = Gauge(), built, trained
    sys.exit(cli.main(["train", RECIPE, *words]))


def write_first_weights(words: list[str]) -> float:
    """Return the size of the whole model, with its teacher."""
    model = methods.build(recipe.load(RECIPE, words))
    safetensors.torch.save_file(model.encoder.state_dict(), "first.safetensors")
    return sum(each.nbytes for each in model.parameters()) / 1e6


def exported(out: str) -> float:
    return Gauge().peak(lambda: cli.main(["export", "run", f"--out={out}"]))


def compare_ways(words: list[str]) -> None:
    heading("way", "held", "of DDP's", "peak of a step", "plan", "plan's error")
    found = {}
    for name, keys in WAYS.items():
        held, peak = found[name] = apart(steps, words + keys, ranks=RANKS)
        share, estimate = f"{held / found['DDP'][0]:.0%}", apart(planned, words + keys)
        error = f"{estimate / peak - 1:+.1%}"
        row(name, f"{held:,.0f} MB", share, f"{peak:,.0f} MB", f"{estimate:,.0f} MB", error)


def follow_a_run(words: list[str]) -> None:
    heading("a sharded rank", "peak")
    row("the whole model's weights, to compare", f"{apart(write_first_weights, words):,.0f} MB")
    keys = [*WAYS["sharded"], "model.weights=first.safetensors", "run.dir=run"]
    forked.call(stages, words + keys, ranks=RANKS)
    for name, peak in files.read_json(Path("peaks.json")).items():
        row(name, f"{peak:,.0f} MB")
    heading("hpc export", "peak", "the file")
    for out in ("encoder.safetensors", "encoder.pt"):
        row(out, f"{apart(exported, out):,.0f} MB", f"{Path(out).stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    forked.LIMIT_S = 1800  # On a busy machine, four ranks wait long for each other.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        compare_ways([*MODEL, *sys.argv[1:]])
        follow_a_run([*MODEL, *sys.argv[1:]])
