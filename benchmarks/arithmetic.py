"""Count the arithmetic of a DINOv2 step on ViT-L, and time a small step beside lightly's.

python -m benchmarks.arithmetic [KEY=VALUE ...]

The keys change the small step. It has the model, the views and the heads of lightly's example.
Its drop-path is our recipe's 0.3, and `model.drop_path=0.1` gives the example's.
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import heading, row, spread
from hpc.settings import recipe
from train import methods
from train.distributed import world
from train.encoders.drop_path import skip_dropped_rows
from train.encoders.dropout import Dice
from train.learning.learner import Learner
from train.settings.recipe import TrainingRecipe

PUBLISHED = ["data.path=demo", "train.device=cpu"]
SMALL = ["model.backbone=dinov2-small", "train.batch_size=8", "method.frozen_epochs=0"]
ROUNDS = 3


def tflop_an_image(images: int, *, skips: bool = True) -> float:
    """Count one GPU's forward and backward pass. The authors' GPUs each had 64 images."""
    settings, dice = recipe.load("dinov2-imagenet.yaml", PUBLISHED), Dice()
    step = methods.Step(number=0, total=1, epoch=0, lr=0, peak_lr=0, batch_size=images, seed=0)
    with torch.device("meta"):
        method = methods.build(settings)
        dice.start(labels := torch.arange(images))
        groups = {
            name: torch.empty(images, each.per_image, *each.shape)
            for name, each in settings.views.by_group().items()
        }
        batch = methods.Batch(groups, dice.uniforms, torch.zeros(()), dice.places)
    if skips:
        skip_dropped_rows(method, dice)
    with FlopCounterMode(display=False) as counter:
        method.loss(method(batch), labels, step)["loss"].backward()
    return counter.get_total_flops() / images / 1e12


def steps(settings: TrainingRecipe, ranks: world.World) -> dict[str, Callable[[], object]]:
    """Both take the same views, which are ready in memory."""
    from benchmarks import lightly_dinov2

    learner, images = Learner(settings, ranks), settings.train.batch_size
    large, small = (
        torch.randn(images * each.per_image, *each.shape[::-1]).permute(0, 3, 1, 2)
        for each in settings.views.by_group().values()
    )
    theirs = lightly_dinov2.trainer(settings, learner.network.model.config.prototypes)
    return {
        "ours": partial(learner.learn, large, torch.zeros(images).long(), 1e-4, {"local": small}),
        "lightly": partial(theirs, large.contiguous(), small.contiguous()),
    }


def seconds_a_step(contenders: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Return CPU times. The contenders take turns, after a step each that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, step in contenders.items():
            began = time.process_time()
            step()
            times[name].append(time.process_time() - began)
    return {name: each[1:] for name, each in times.items()}


def main(words: Sequence[str]) -> None:
    settings = recipe.load("dinov2-imagenet.yaml", [*PUBLISHED, *SMALL, *words])
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        torch.set_num_threads(1)
        heading("images on a GPU", "TFLOP an image", "with every row computed")
        row(64, *(f"{tflop_an_image(64, skips=each):.3f}" for each in (True, False)))
        heading("drop-path", "ours, CPU seconds a step", "lightly", "times as fast")
        ours, theirs = seconds_a_step(steps(settings, ranks)).values()
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        row(settings.model.drop_path, spread(ours), spread(theirs), spread(ratios))


if __name__ == "__main__":
    main(sys.argv[1:])
