"""For each rank to run: one backward pass on its share, saved for the test to compare."""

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
