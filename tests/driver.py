"""Driving the product from outside, as a user does."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).parent.parent
CLUSTER_SCRIPT = ROOT / "slurm/test-cluster.sh"
BUNDLED = "simclr.yaml"

EXACT = [
    BUNDLED,
    "train.steps=10",
    "train.precision=fp64",
    "views.size=12",
    "eval.enabled=false",
    "log.report=false",
]
"""A run whose losses are compared across numbers of ranks and ways of starting."""

TINY_STEPS = 60
TINY = [BUNDLED, f"train.steps={TINY_STEPS}", "train.batch_size=250", "views.size=8"]
TINY += ["eval.enabled=false", "checkpoint.every_steps=4", "train.device=cpu", "log.report=false"]
"""A run to interrupt. An epoch has 20 steps."""

DISTILL = ["distill.yaml", "data.path=demo", "model.backbone=convnet", "views.size=16"]
DISTILL += [f"method.teacher={ROOT}/tests/kept/dinov2-edition-1/run", "log.every_steps=1"]

STOP_AT_FOUR = """
from train.learning.learner import Learner
def update(self, lr, update=Learner.update):
    update(self, lr)
    if self.step == 4:
        os.kill(os.getpid(), 15)
Learner.update = update
"""
"""A prelude for `forked.hpc`."""


def checkpoint(run, step):
    """Return what a run has saved, with each tensor whole."""
    import torch
    from torch.utils._pytree import tree_map

    path = Path(run, f"checkpoints/step-{step:08d}.pt")
    parts = [torch.load(file) for file in sorted(path.glob("part-*")) or [path]]
    return tree_map(lambda *x: torch.cat(x) if x[1:] and torch.is_tensor(x[1]) else x[0], *parts)


def command(*words):
    return [sys.executable, "-m", "hpc", *map(str, words)]


def hpc(*words, expect=0, env=None, timeout=300):
    """Run a command to its end, and return all that it printed."""
    return run(command(*words), expect=expect, env=env, timeout=timeout)


LOGIN = []
"""In a cluster test, the words that run a command as the cluster's ordinary user."""


def as_user(words, env=None):
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    login = [] if CLUSTER_SCRIPT in words else LOGIN
    return list(map(str, [*login, *["env"] * bool(variables), *variables, *words]))


def run(words, expect=0, env=None, timeout=300):
    done = subprocess.run(
        as_user(words, env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


def wait_until(condition, timeout=120, every=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(every)
    return result


def status(folder):
    return json.loads(hpc("status", folder, "--json"))


def metrics(folder):
    file = Path(folder, "metrics.jsonl")
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(folder):
    return [line["loss"] for line in metrics(folder) if "loss" in line]


def wait_for_step(folder, step):
    wait_until(lambda: len(losses(folder)) >= step)


def assert_same_losses(folder, reference):
    assert len(losses(reference)) >= 10
    np.testing.assert_allclose(losses(folder), losses(reference), rtol=0, atol=1e-8)


def assert_same_run(folder, reference):
    """Bit for bit the same weights, and each step once."""
    import torch

    name = f"checkpoints/step-{TINY_STEPS:08d}.pt"
    ours, theirs = (torch.load(Path(run, name), weights_only=True) for run in (folder, reference))
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert [line["step"] for line in metrics(folder)] == list(range(1, TINY_STEPS + 1))
    assert losses(folder) == losses(reference)


def blocks(page, language):
    """Return the code blocks of a page of the docs."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def altered_code(folder, addition):
    """Return variables that select a copy of the product, with code added to the trainer's."""
    for package in ("hpc", "pipelines", "train"):
        shutil.copytree(ROOT / package, Path(folder, package))
    with Path(folder, "train/commands/train.py").open("a") as file:
        file.write(f"\n{addition}\n")
    return {"PYTHONPATH": str(Path(folder).absolute())}


class Brake:
    """Slows a run's steps until it is released, so that a test can act in the middle of it."""

    def __init__(self, addition=""):
        self._file = Path("brake").absolute()
        self._file.touch()
        self._journal = Path("steps-done").absolute()
        self.env = altered_code(
            "braked",
            f"""
from train.learning.learner import Learner
BRAKE = {str(self._file)!r}
def _update(self, lr, update=Learner.update):
    update(self, lr)
    if os.environ.get("RANK", "0") == "0":
        with open({str(self._journal)!r}, "a") as journal:
            print(self.step, file=journal)
    if self.step > 5 and os.path.exists(BRAKE):
        time.sleep(1 if self.step < 20 else 3)
Learner.update = _update
{addition}""",
        )

    def release(self):
        self._file.unlink()

    def steps_done(self):
        """Every step that was computed, in all attempts."""
        return [int(line) for line in self._journal.read_text().split()]


def photo(seed, height, width):
    """Smooth colours with some hard edges, which is what shows a resize or a blur up."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    for _ in range(4):
        top, left = random.integers(0, height), random.integers(0, width)
        pixels[top : top + height // 4, left : left + width // 6] = random.integers(0, 256, 3)
    return Image.fromarray(pixels)


def photo_folder(folder, count, classes=("",), first_seed=0):
    for index in range(count):
        path = Path(folder, classes[index % len(classes)], f"{index:03d}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        size = 60 + 7 * (index % 9), 120 - 9 * (index % 8)
        photo(first_seed + index, *size).save(path, quality=95)
    return Path(folder)


def clothes_folder(folder, count, first=0):
    """Real images, from the demo set, as JPEG files in class folders."""
    from pipelines.reading.sources import open_source

    source = open_source("demo", "val")
    for index in range(first, first + count):
        file = Path(folder, source.classes[source.labels[index]], f"{index}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(source.read(index).data).save(file, quality=95)
    return Path(folder)


def coco_of(folder, top, images="train2017"):
    """Copy class folders, in order, into COCO's layout. Return the annotations file."""
    files = sorted(Path(folder).glob("*/*"))
    names = sorted({file.parent.name for file in files})
    content = {"images": [], "annotations": []}
    content["categories"] = [
        {"id": 90 - n, "name": name} for n, name in enumerate([*names, "speck"])
    ]
    Path(top, images).mkdir(parents=True)
    for number, file in enumerate(files, 100):
        shutil.copy(file, Path(top, images, f"{number:012d}.jpg"))
        content["images"].append({"id": number, "file_name": f"{number:012d}.jpg"})
        for category, area in ((names.index(file.parent.name), 50), (len(names), 1)):
            annotation = {"image_id": number, "category_id": 90 - category, "area": area}
            content["annotations"].append(annotation | {"iscrowd": 0, "segmentation": [[0, 0]]})
    file = Path(top, f"annotations/instances_{Path(images).name}.json")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    return file
