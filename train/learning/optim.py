"""Optimisers, and the learning rate's schedule."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from train.distributed.parallel import Parallel
from train.encoders.libraries import transformer_in
from train.settings.config import OptimConfig

LARS_TRUST = 0.001


def make_optimizer(
    config: OptimConfig, model: nn.Module, parallel: Parallel, parts: Collection[str] = ()
) -> Optimizer:
    """Biases and the parameters of norm layers, which have one axis, are not decayed or adapted.

    `parts` names the submodules and parameters that will be given rates of their own.
    """
    scales = _layer_scales(model, config.layer_decay)
    transformer = transformer_in(getattr(model, "encoder", None))
    of_patches = {*transformer.embedding.parameters()} if transformer else set()
    alike: dict[tuple[bool, float, str | None], list[nn.Parameter]] = {}
    for name, parameter in trained_parameters(model).items():
        part = next((part for part in parts if f"{name}.".startswith(f"{part}.")), None)
        is_bias = parameter.ndim <= 1
        scale = scales.get(name, 1.0) * (config.bias_lr_scale if is_bias else 1.0)
        scale *= config.patch_lr_scale if parameter in of_patches else 1.0
        kind = (config.decay_biases or not is_bias, scale, part)
        alike.setdefault(kind, []).append(parallel.held(name, parameter))
    groups: list[dict[str, Any]] = [
        {"params": parameters, "adapt": decayed, "scale": scale, "part": part}
        | {"weight_decay": config.weight_decay * decayed}
        for (decayed, scale, part), parameters in alike.items()
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, lr=config.lr, betas=(config.momentum, config.beta2))
    if config.name == "sgd":
        return torch.optim.SGD(
            groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov
        )
    options = {"momentum": config.momentum, "lr_in_momentum": config.lr_in_momentum}
    return Lars(groups, {"lr": config.lr, **options}, parallel)


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return them by name, the weights first. Version 1 of checkpoints numbers them so."""
    trained = [item for item in model.named_parameters() if item[1].requires_grad]
    return dict(sorted(trained, key=lambda item: item[1].ndim <= 1))


def _layer_scales(model: nn.Module, decay: float) -> dict[str, float]:
    """A block is a numbered part of the encoder. What comes before the first is one step lower."""
    depths, blocks = {}, dict[str, None]()
    names = [name for name, _ in model.named_parameters() if name.startswith("encoder.")]
    for name in names:
        if block := re.match(r".*?[._]\d+\.", name):
            blocks[block[0]] = None
        depths[name] = (len(blocks), block is not None)
    # A token that stands in for patches belongs with their embedding.
    depths |= {
        name: (0, False) for name, each in model.named_parameters() if is_a_mask_token(name, each)
    }
    return {
        name: decay ** (len(blocks) + 1 - depth)
        for name, (depth, in_block) in depths.items()
        if in_block or depth < len(blocks)
    }


def is_a_mask_token(name: str, parameter: nn.Parameter) -> bool:
    return name == "mask_token" and parameter.ndim > 1


def set_rates(optimizer: Optimizer, lr: float, own: Mapping[str, float], decay: float) -> None:
    """`own` has the rates of the parts that have their own. A part with a rate of 0 stays put."""
    for group in optimizer.param_groups:
        group["lr"] = own.get(group["part"], lr) * group["scale"]
        group["weight_decay"] = decay * group["adapt"]
        for parameter in group["params"] if own.get(group["part"]) == 0 else ():
            parameter.grad = None


def clip(
    parameters: Iterable[nn.Parameter], most: float, parallel: Parallel, *, each: bool
) -> None:
    """Scale the gradients down to a norm of `most` at most, without waiting for the GPU."""
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        norms = parallel.norms(gradients)
        scales = (most / ((norms if each else norms.norm()) + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, scales.unbind() if each else scales)


def learning_rate(
    step: int, *, peak: float, warmup_steps: int, total_steps: int, final_scale: float = 0.0,
    first_scale: float = 0.0,
) -> float:  # fmt: skip
    """Return the rate for a step, counted from 0: up in a line, then down along a cosine."""
    if step < warmup_steps:
        return peak * first_scale + peak * (1 - first_scale) * (step + 1) / warmup_steps
    cosine = (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2
    return peak * (final_scale + (1 - final_scale) * cosine)


class Lars(Optimizer):
    """SGD in which each layer's step is in proportion to its weights, as SimCLR defines it.

    It works on lists of tensors and reads no value, so it never waits for the GPU.
    """

    def __init__(self, groups: Any, defaults: dict[str, Any], parallel: Parallel) -> None:
        super().__init__(groups, defaults)
        self._parallel = parallel

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            updates = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            if group["adapt"]:
                weight_norms = self._parallel.norms(weights)
                update_norms = self._parallel.norms(updates)
                defined = (weight_norms > 0) & (update_norms > 0)
                trust = torch.where(defined, LARS_TRUST * weight_norms / update_norms, 1.0)
                torch._foreach_mul_(updates, trust.unbind())

            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            before, after = (
                (group["lr"], 1) if group.get("lr_in_momentum", True) else (1, group["lr"])
            )
            torch._foreach_add_(velocities, updates, alpha=before)
            torch._foreach_sub_(weights, velocities, alpha=after)
