"""Optimisers, and the learning rate's schedule."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from train.config import OptimConfig

LARS_TRUST = 0.001


def make_optimizer(config: OptimConfig, model: nn.Module) -> Optimizer:
    """Biases and batch norm's parameters, the ones with one axis, are not decayed or adapted."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in trained if parameter.ndim > 1]
    others = [parameter for parameter in trained if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"params": weights, "weight_decay": config.weight_decay, "adapt": True},
        {"params": others, "weight_decay": 0.0, "adapt": False},
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, lr=config.lr, betas=(config.momentum, 0.999))
    if config.name == "sgd":
        return torch.optim.SGD(
            groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov
        )
    return Lars(groups, {"lr": config.lr, "momentum": config.momentum})


def learning_rate(step: int, *, peak: float, warmup_steps: int, total_steps: int) -> float:
    """Return the rate for a step, counted from 0: up in a line, then down along a cosine."""
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    return peak * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


class Lars(Optimizer):
    """SGD in which each layer's step is in proportion to its weights, as SimCLR defines it.

    It works on lists of tensors and reads no value, so it never waits for the GPU.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            updates = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            if group["adapt"]:
                weight_norms = torch.stack(torch._foreach_norm(weights))
                update_norms = torch.stack(torch._foreach_norm(updates))
                defined = (weight_norms > 0) & (update_norms > 0)
                trust = torch.where(defined, LARS_TRUST * weight_norms / update_norms, 1.0)
                torch._foreach_mul_(updates, trust.unbind())

            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates, alpha=group["lr"])
            torch._foreach_sub_(weights, velocities)
