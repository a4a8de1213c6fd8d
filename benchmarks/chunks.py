"""The memory of a step of ResNet-18 at 96 px on the CPU, by batch and by chunk.

python -m benchmarks.chunks
"""

import time

import torch

from benchmarks.measuring import apart, heading, peak_growth_mb, row
from hpc.settings import recipe
from train.distributed import world
from train.learning.learner import Learner

MODEL = ["model.backbone=resnet18", "views.size=96", "train.device=cpu"]


def step(batch: int, chunk: int) -> tuple[float, float]:
    sizes = [f"train.batch_size={batch}", f"train.chunk_size={chunk}"]
    settings = recipe.load("simclr.yaml", MODEL + sizes)
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        learner, labels = Learner(settings, ranks), torch.zeros(batch, dtype=torch.long)
        views = torch.randn(2 * batch, 96, 96, 3).permute(0, 3, 1, 2)
        began = time.monotonic()
        return peak_growth_mb(lambda: learner.backward(views, labels)), time.monotonic() - began


if __name__ == "__main__":
    heading("batch", "chunk", "peak memory of a step", "images a second")
    for batch, chunk in ((64, 64), (256, 256), (256, 64), (512, 64), (512, 32)):
        mb, took_s = apart(step, batch, chunk)
        row(batch, "none" if chunk == batch else chunk, f"{mb:,.0f} MB", f"{batch / took_s:.0f}")
