"""The parts of test_gradients.py that run on a rank."""

import os

import torch

from hpc.settings import recipe
from train.distributed import world
from train.distributed.collectives import my_share
from train.learning.learner import Learner


def save(overrides, hosts=None):
    if hosts:
        os.environ["SLURMD_NODENAME"] = hosts[int(os.environ["RANK"])]
    settings = recipe.load("simclr.yaml", overrides)
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        learner = Learner(settings, ranks)
        images = torch.load("images.pt")
        mine = images[my_share(len(images))]
        figures = learner.backward(mine.flatten(0, 1), torch.zeros(len(mine), dtype=torch.long))
        model = learner.network.model
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.save((figures["loss"], gradients, model.state_dict()), f"rank-{ranks.rank}.pt")


def check_slope(overrides):
    """Compare the gradient with a central difference of the loss, along a random direction."""
    settings = recipe.load("simclr.yaml", overrides)
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        learner, count = Learner(settings, ranks), settings.train.batch_size
        batch = torch.randn(2 * count, 3, 8, 8), torch.zeros(count, dtype=torch.long)
        weight = next(learner.network.model.parameters())
        direction = torch.randn_like(weight)
        learner.backward(*batch)
        slope, losses = (weight.grad * direction).sum(), []
        for distance in (1e-7, -2e-7):
            weight.data += distance * direction
            losses.append(learner.backward(*batch)["loss"])
        torch.testing.assert_close((losses[0] - losses[1]) / 2e-7, slope, rtol=1e-5, atol=0)
