"""The steps of `make gpu-check`. Each runs in a process of its own, and returns lines to print."""

import importlib.util
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import images, machine, rivals
from benchmarks.measuring import per_second
from hpc.errors import STOPPED
from hpc.scheduler import gpu_types
from hpc.settings import recipe
from hpc.storage import files
from hpc.storage.runfolder import RunFolder
from pipelines.formats import published
from pipelines.rendering.backends import BACKENDS, is_installed
from tests.driver import ROOT, command, losses, metrics
from train.data.sets import Data
from train.distributed import collectives, world
from train.learning.learner import Learner
from train.planning import in_the_job, plan
from train.planning.choosing import Ranks
from train.settings.recipe import TrainingRecipe

REHEARSAL = ["model.backbone=resnet18", "model.head_width=64", "views.size=32"]
REHEARSAL += ["train.batch_size=8", "train.compile=true", "cluster.tasks_per_node=1"]
"""On a CPU, these make every step small enough. The model is still compiled."""

TINY_VIT = ["model.backbone=vit", "model.vit_width=48", "model.vit_depth=2", "method.prototypes=64"]
TINY_VIT += ["views.groups.local.size=16"]

TOP_KERNELS = 8


@dataclass(frozen=True)
class Given:
    device: str
    overrides: list[str]
    photos: str | None = None
    cifar: str | None = None

    def settings(self, *own: str) -> list[str]:
        """Return a step's overrides. The user's come last, so they win."""
        common = [f"train.device={self.device}", "cluster.launcher=local", "log.trackers=[]"]
        common += ["log.report=false", "cluster.max_restarts=0"]
        return [*common, *own, *REHEARSAL * (self.device == "cpu"), *self.overrides]

    def imagenet(self, *own: str) -> list[str]:
        made_up = Path("photos").absolute()
        if not (self.photos or made_up.exists()):
            images.jpegs(Path(tempfile.mkdtemp(dir=".")), 20_000, classes=1000).rename(made_up)
        return ["simclr-imagenet.yaml", *self.settings(f"data.path={self.photos or made_up}", *own)]


def main_job(given: Given) -> list[str]:
    """Submit the ImageNet recipe twice. One run is stopped and resumed, and both must agree."""
    steps = 400 if given.device == "cuda" else 100
    words = given.imagenet("train.batch_size=64", f"train.steps={steps}", "log.every_steps=1")
    words += ["train.deterministic=true"]
    for old in ("unbroken", "resumed"):
        shutil.rmtree(old, ignore_errors=True)

    stopped = subprocess.Popen(command("submit", *words, "run.dir=resumed"))
    while stopped.poll() is None and len(losses("resumed")) < 3:
        time.sleep(0.02)
    stopped.terminate()
    assert stopped.wait() == STOPPED, "The run did not save and stop."
    stopped_at = len(losses("resumed"))
    subprocess.run(command("submit", "resumed"), check=True)
    subprocess.run(command("submit", *words, "run.dir=unbroken"), check=True)

    last = f"checkpoints/step-{steps:08d}.pt"
    ours, theirs = (torch.load(Path(run, last))["model"] for run in ("resumed", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    biases = [value for name, value in ours.items() if name.endswith("bn1.bias")]
    assert not biases or any(map(torch.any, biases)), "No gradient reached the encoder."
    cold_s, warm_s = (line["startup_s"] for line in metrics("resumed") if "startup_s" in line)
    log = Path("resumed/logs/attempt-001/rank-0.log").read_text().splitlines()
    return [
        *itertools.takewhile(lambda line: "step 1/" not in line, log),
        f"Stopped at step {stopped_at} of {steps}, it ended with the weights of an unbroken run.",
        f"It started in {cold_s:.0f} s, and again in {warm_s:.0f} s.",
    ]


def speed(given: Given, who: str, mode: str, precision: str) -> list[str]:
    """Time ResNet-50 on one GPU. Ours runs the code of several ranks, and a rival does not."""
    if who == "lightly" and not importlib.util.find_spec("lightly"):
        return ["It is left out, because lightly is not installed."]
    name, *words = given.imagenet("train.batch_size=256")
    words += [f"train.compile={mode == 'compiled'}", f"train.precision={precision}"]
    return _speed_of(recipe.load(name, words), given, who)


def vit_large(given: Given, mode: str) -> list[str]:
    """Time ViT-L under DINOv2, with its authors' 64 images on a GPU."""
    if given.device == "cpu":
        given = replace(given, overrides=[*TINY_VIT, *given.overrides])
    _, *words = given.imagenet("train.batch_size=64")
    words += [f"train.compile={mode == 'compiled'}"]
    return _speed_of(recipe.load("dinov2-imagenet.yaml", words), given, "ours")


def _speed_of(settings: TrainingRecipe, given: Given, who: str) -> list[str]:
    place, bound = world.take_place(settings)
    with world.join(settings, place, bound, same={}) as ranks:
        data = Data.open(settings, scoring=False, device=bound.device)
        settled, _ = in_the_job.settled(data.recipe, data.outputs, ranks)
        began = time.monotonic()
        if who == "ours":
            step, batches = _ours(settled, data, ranks)
        else:
            step, batches = rivals.trainer(who, data, ranks), rivals.batches(who, data, ranks)
        ready = next(batches)
        step(ready)
        start_s = time.monotonic() - began
        size, count = settings.train.batch_size, 60 if given.device == "cuda" else 5
        # Workers fill their queues during the first measure, so the warm-up must drain those.
        alone = size * per_second(map(step, itertools.repeat(ready)), count // 2)
        waits: list[float] = []
        whole = per_second(map(step, _timed(batches, waits)), count, 3 * ranks.threads)
        peak = torch.cuda.max_memory_allocated() / 1e9 if given.device == "cuda" else None
        return [
            f"whole step {size * whole:,.0f} images/s, model alone {alone:,.0f}, batch {size}",
            f"the host waits for data {sum(waits[-count:]) * whole / count:.0%} of the time, "
            f"views by {data.backend if who == 'ours' else 'a DataLoader'}",
            f"the first step ends after {start_s:.0f} s"
            + (f", and the GPU's memory peaks at {peak:.1f} GB" if peak else ""),
            *(_beside_the_plan(settled, ranks, alone / size) if who == "ours" else ()),
            *_top_kernels(lambda: step(ready), given.device),
        ]


def _beside_the_plan(settings: TrainingRecipe, ranks: world.World, steps_per_s: float) -> list[str]:
    on_gpu = ranks.device.type == "cuda"
    unscored = replace(settings, eval=replace(settings.eval, enabled=False))
    found = plan.make(unscored, (), Ranks(1, 1), on_gpu=on_gpu, room=sys.maxsize)
    ((way, need),) = found.needs.items()
    rate, peak = found.flop * steps_per_s / 1e12, gpu_types.peak_tflop_per_s(ranks.bound.name)
    lines = [
        f"the model alone reaches {rate:,.1f} TFLOP/s"
        + (f", {rate / peak:.0%} of the peak" if peak else ""),
        f"the plan for {way} has {need.tensors / 1e9:.1f} GB of tensors, "
        f"and {need.on_a_gpu / 1e9:.1f} GB in all",
    ]
    if on_gpu:
        free, total = torch.cuda.mem_get_info()
        lines.append(
            f"that is {need.tensors / torch.cuda.max_memory_allocated():.2f} times "
            f"max_memory_allocated, and the GPU has {(total - free) / 1e9:.1f} GB in use"
        )
    return lines


def _ours(
    settings: TrainingRecipe, data: Data, ranks: world.World
) -> tuple[Callable[[Any], object], Iterator[Any]]:
    collectives.act_as_one_of_many()
    learner = Learner(settings, ranks, data.train.classes)
    loader = data.loader(data.train, ranks.device, ranks.threads)

    def step(batch: Any) -> None:
        learner.learn(batch.views, data.labels(batch.indices), 0.01, batch.groups)
        ranks.any(False)  # This is the trainer's vote on whether to stop.

    return step, loader.training(data.plan(), itertools.count(), 0, 1)


def _timed(batches: Iterator[Any], waits: list[float]) -> Iterator[Any]:
    while True:
        began = time.monotonic()
        batch = next(batches)
        waits.append(time.monotonic() - began)
        yield batch


def _top_kernels(step: Callable[[], object], device: str, steps: int = 3) -> list[str]:
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profiler:
        per_second(iter(lambda: [step()], None), steps, warm_up=0)
    measure = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    kernels = [(getattr(each, measure), each.key) for each in profiler.key_averages()]
    top = [(sum(us for us, _ in kernels), "all kernels"), *sorted(kernels)[: -TOP_KERNELS - 1 : -1]]
    return [f"{us / steps / 1000:8.1f} ms a step  {name[:80]}" for us, name in top]


def loaders(given: Given) -> list[str]:
    """Time each backend's loader alone."""
    lines = []
    name, *words = given.imagenet("train.batch_size=256")
    settings = recipe.load(name, words)
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        for backend in filter(is_installed, BACKENDS):
            data = Data.open(settings, scoring=False).with_backend(backend)
            loader = data.loader(data.train, ranks.device, ranks.threads)
            rate = per_second(loader.training(data.plan(), range(28), 0, 1), 20)
            lines.append(f"{backend}: {rate * settings.train.batch_size:,.0f} images/s")
    return lines


def tests(given: Given, *names: str) -> list[str]:
    chosen = ["-m", "gpu"] if given.device == "cuda" else ["--rehearse"]
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *chosen]
    subprocess.run([*pytest, *(ROOT / "tests" / name for name in names)], check=True)
    log = Path(sys.argv[1]).with_suffix(".log").read_text().splitlines()
    return [*(line for line in log if line.startswith("SKIPPED")), log[-1].strip("= ")]


def cifar(given: Given) -> list[str]:
    """Train the CIFAR-10 recipe for 200 epochs. A run that has begun goes on."""
    data, origin = _cifar_data(Path(str(given.cifar)))
    words = given.settings(f"data.path={data}", f"data.val_path={data}", "train.epochs=200")
    if given.device == "cpu":
        words = ["train.steps=20", "eval.bank_size=500", "model.small_stem=false", *words]
    subprocess.run(command("submit", "simclr-cifar10.yaml", *words, "run.dir=cifar"), check=True)
    lines = metrics("cifar")
    rates = sorted(line["images_per_s"] for line in lines if "loss" in line)
    return [
        f"{RunFolder(Path('cifar')).status().step} steps on {origin}, "
        f"at a median of {rates[len(rates) // 2]:,.0f} images/s",
        *(
            f"step {line['step']}: kNN {line['knn_top1']:.1%}, linear {line['linear_top1']:.1%}"
            for line in lines
            if "knn_top1" in line
        ),
        "lightly publishes 84.8% kNN, as the best of 200 epochs.",
    ]


def _cifar_data(path: Path) -> tuple[Path, str]:
    """Return the images in a layout that is kept in memory, and where they came from."""
    if published.find(path, "train"):
        return path, "the published files"
    converted = Path("cifar-data").absolute()
    if not (converted / "batches.meta.txt").exists():
        with tempfile.TemporaryDirectory() as unpacked:
            if path.is_file():
                shutil.unpack_archive(path, unpacked, filter="data")
            trains = Path(unpacked if path.is_file() else path).glob("**/train")
            if not (train := next(trains, None)):
                sys.exit(f"error: {path} has no folders named train and test.")
            images.cifar_in_memory(train.parent, converted)
    return converted, "image files, which as JPEGs would differ from the published pixels"


if __name__ == "__main__":
    result, options, function, *arguments = sys.argv[1:]
    found = globals()[function](Given(**json.loads(options)), *arguments)
    record = {"given": json.loads(options), "machine": machine.describe(), "lines": found}
    files.write_json(Path(result), record)
