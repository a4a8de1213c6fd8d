"""A model whose blocks are recomputed, against the same model that keeps its activations."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from train.encoders import dropout, vit
from train.learning.recomputing import recompute_blocks


class Noisy(nn.Module):
    """It has every kind of state that a second pass could get wrong."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.drop, self.calls = nn.BatchNorm1d(8), nn.Dropout(0.3), 0

    def forward(self, x):
        self.calls += 1
        x = self.drop(self.norm(self.linear(x))) * torch.rand(()) * self.calls
        return F.dropout(x, 0.2).sin()


def resnet():
    return torchvision.models.resnet._resnet(torchvision.models.resnet.BasicBlock, [1] * 4, None, 0)


MODELS = {
    "noisy": (lambda: nn.Sequential(Noisy(), Noisy()), (8,)),
    "vit": (lambda: nn.Sequential(vit.Block(8, 2, 0.2), vit.Block(8, 2, 0.4)), (5, 8)),
    "resnet": (lambda: resnet().layer2, (64, 4, 4)),
}


def two_passes(name, *, recomputed):
    """Return the gradients and the state, and how many values were kept for the backward pass."""
    torch.manual_seed(0)
    (make, shape), dice, kept = MODELS[name], dropout.Dice(), []
    model, dice.functions = make().double(), dropout.PerImageFunctions(dice)
    inputs = torch.randn(2, 6, *shape, dtype=torch.float64)
    dropout.draw_per_image(model, dice)
    if recomputed:
        recompute_blocks(model, dice)
    loss = 0
    for number, x in enumerate(inputs):
        dice.start(torch.arange(6) + 6 * number)
        hooks = (lambda x: kept.append(x.numel()) or x), (lambda x: x)
        with dice.functions, torch.autograd.graph.saved_tensors_hooks(*hooks):
            y = model(x)
        loss += y.square().mean()
    loss.backward()
    return ([each.grad for each in model.parameters()], model.state_dict()), sum(kept)


@pytest.mark.parametrize("name", MODELS)
def test_less_is_kept_and_the_gradients_and_the_buffers_are_the_same(name):
    (found, few), (expected, many) = (two_passes(name, recomputed=each) for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert few < many / 4
