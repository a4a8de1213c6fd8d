import numpy as np
import pytest
import torch

from train.config import OptimConfig
from train.learning import optim


def test_lars_follows_the_formula_written_out():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)).double()
    torch.nn.init.zeros_(model[1].weight)
    lars = optim.make_optimizer(OptimConfig(name="lars", weight_decay=0.01), model)
    weights = [parameter.detach().numpy().copy() for parameter in model.parameters()]
    velocities = [np.zeros_like(weight) for weight in weights]
    for lr in (0.5, 0.3, 0.1):
        for parameter, w, v in zip(model.parameters(), weights, velocities, strict=True):
            parameter.grad = torch.randn_like(parameter)
            g, trust = parameter.grad.numpy().copy(), 1.0
            if w.ndim > 1:
                g += 0.01 * w
                trust = 0.001 * np.linalg.norm(w) / np.linalg.norm(g) if w.any() else 1.0
            v[...] = 0.9 * v + lr * trust * g
            w -= v
        for group in lars.param_groups:
            group["lr"] = lr
        lars.step()
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        np.testing.assert_allclose(parameter.detach(), weight, rtol=1e-12)


def test_the_rate_warms_up_and_then_follows_torchs_cosine():
    ours = [optim.learning_rate(step, peak=2, warmup_steps=4, total_steps=20) for step in range(20)]
    sgd = torch.optim.SGD([torch.zeros(1)], lr=2)
    cosine, theirs = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 16), []
    for _ in range(16):
        theirs += cosine.get_last_lr()
        sgd.step()
        cosine.step()
    assert ours == pytest.approx([0.5, 1, 1.5, 2, *theirs])


def test_both_published_scalings_give_4_8_at_batch_4096():
    assert OptimConfig(lr=0.3, lr_scaling="linear").peak_lr(4096) == pytest.approx(4.8)
    assert OptimConfig(lr=0.075, lr_scaling="sqrt").peak_lr(4096) == pytest.approx(4.8)
