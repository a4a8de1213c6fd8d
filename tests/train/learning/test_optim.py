import re

import numpy as np
import pytest
import torch

from hpc.settings import recipe
from tests import forked
from train import methods
from train.distributed.parallel import Replicated
from train.learning import optim
from train.settings.config import OptimConfig


def test_lars_follows_the_formula_written_out():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)).double()
    torch.nn.init.zeros_(model[1].weight)
    lars = optim.make_optimizer(OptimConfig(name="lars", weight_decay=0.01), model, Replicated())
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


def test_each_block_learns_at_a_share_of_the_next_ones_rate_and_biases_at_their_own():
    words = ["model.vit_depth=2", "optim.layer_decay=0.5", "optim.bias_lr_scale=0.1"]
    settings = recipe.load("dinov2.yaml", words)
    model = methods.build(settings)
    optimizer = optim.make_optimizer(settings.optim, model, Replicated(), ["head.prototypes"])
    optim.set_rates(optimizer, 8, {"head.prototypes": 3}, decay=0.25)
    found = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    expected = {
        "encoder.pos_embed": (1, 0.25),
        "encoder.patch_embed.proj.weight": (1, 0.25),
        "encoder.blocks.0.attn.qkv.weight": (2, 0.25),
        "encoder.blocks.1.mlp.fc2.weight": (4, 0.25),
        "encoder.blocks.1.mlp.fc2.bias": (0.4, 0),
        "encoder.norm.weight": (0.8, 0),
        "head.mlp.0.weight": (8, 0.25),
        "head.prototypes": (3, 0.25),
    }
    assert {name: found[model.get_parameter(name)] for name in expected} == expected


@pytest.mark.parametrize(("each", "norms"), [(False, [1 / 17**0.5, 4 / 17**0.5]), (True, [0.5, 1])])
def test_clipping_is_of_the_whole_gradient_or_of_each_tensor(each, norms):
    parameters = [torch.nn.Parameter(torch.zeros(4)) for _ in range(2)]
    parameters[0].grad, parameters[1].grad = torch.full([4], 0.25), torch.ones(4)
    optim.clip(parameters, 1, Replicated(), each=each)
    assert [parameter.grad.norm().item() for parameter in parameters] == pytest.approx(norms, 1e-5)


def test_a_run_follows_its_schedules_clips_and_keeps_the_prototypes_frozen_at_first():
    spy = """
import torch
def step(self, step=torch.optim.SGD.step):
    trained = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])
    first = next(group for group in self.param_groups if not group["part"])
    print("SEEN", first["lr"], first["weight_decay"], float(norm), len(trained))
    step(self)
torch.optim.SGD.step = step
"""
    words = ["optim={name: sgd, lr: 1, warmup_epochs: 0, final_lr_scale: 0.2, weight_decay: 0.1}"]
    words += ["optim.final_weight_decay=0.3", "train.clip_norm=0.01", "method.frozen_steps=1"]
    words += ["train.steps=2", "train.device=cpu", "eval.enabled=false", "log.report=false"]
    output = forked.hpc("train", "swav.yaml", *words, prelude=spy)
    first, second = np.array([line.split() for line in re.findall("SEEN (.*)", output)], float)
    assert [*first[:3], *second[:3]] == pytest.approx([1, 0.1, 0.01, 0.6, 0.2, 0.01], rel=1e-3)
    assert second[3] == first[3] + 1


@pytest.mark.usefixtures("lightly")
def test_lars_with_the_rate_after_the_momentum_is_lightlys_at_a_changing_rate():
    from lightly.utils.lars import LARS

    def trained(make):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 4).double()
        optimizer = make(model)
        for lr in (5, 1, 3):
            optimizer.zero_grad()
            model(torch.randn(3, 6).double()).square().sum().backward()
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        return model.state_dict()

    config = OptimConfig(weight_decay=1e-20, lr_in_momentum=False, decay_biases=True)
    ours = trained(lambda model: optim.make_optimizer(config, model, Replicated()))
    theirs = trained(lambda m: LARS(m.parameters(), 1, momentum=0.9, weight_decay=1e-20, eps=0))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
