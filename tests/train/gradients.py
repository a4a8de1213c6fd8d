"""Run under torchrun: one backward pass on this rank's share, saved for the test to compare."""

import sys

import torch

from hpc import recipe
from train import device, world
from train.collectives import my_share
from train.learner import Learner

settings, place = recipe.load("simclr.yaml", sys.argv[1:]), world.find_place()
with world.join(settings, place, device.bind(settings, place), same={}, attempt=None) as ranks:
    learner = Learner(settings, ranks)
    images = torch.load("images.pt")
    loss = learner.backward(images[my_share(len(images))].flatten(0, 1))
    model = learner.network.model
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.save((loss, gradients, model.state_dict()), f"rank-{ranks.rank}.pt")
