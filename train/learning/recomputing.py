"""Recomputation keeps only each block's input, and runs the block again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from train.encoders.blocks import blocks_in
from train.encoders.dropout import Dice

States = list[tuple[object, dict[str, Any]]]
"""Some objects, each with a set of attributes."""


def recompute_blocks(model: nn.Module, dice: Dice) -> None:
    """Only `forward` is replaced, so the weights keep their names, and hooks run only once."""
    for block in blocks_in(model):
        if any(parameter.requires_grad for parameter in block.parameters()):
            block.forward = partial(_recomputed, block, block.forward, dice)


def _recomputed(
    block: nn.Module, forward: Callable[..., Any], dice: Dice, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    states: States = [(dice, dict(vars(dice)))]
    for layer in block.modules():
        buffers = {name: x if x is None else x.clone() for name, x in layer._buffers.items()}
        states.append((layer, vars(layer) | {"_buffers": buffers}))
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), _as_before(states, dice)),
    )


@contextlib.contextmanager
def _as_before(states: States, dice: Dice) -> Iterator[None]:
    """Let the second pass find the dice and the block as the first did, and change only copies.

    So it draws the same numbers, and batch norm's running statistics move once.
    """
    present = [(owner, vars(owner)) for owner, _ in states]
    try:
        for owner, attributes in states:
            owner.__dict__ = attributes
        with dice.functions:
            yield
    finally:
        for owner, attributes in present:
            owner.__dict__ = attributes
