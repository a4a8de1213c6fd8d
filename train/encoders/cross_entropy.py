"""A cross-entropy for logits that take gigabytes, as those of all masked patches do."""

from typing import Any

import torch
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss. Both are (rows, outputs), and each row of `targets` sums to 1.

    torch's own keeps two tensors of that size for the backward pass, and makes twice as many.
    """
    losses: Tensor = _CrossEntropy.apply(logits.to(targets.dtype), targets)
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logarithms = logits.log_softmax(1)
        context.save_for_backward(logarithms.exp().sub_(targets))
        return -logarithms.mul_(targets).sum(1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (slopes,) = context.saved_tensors
        return slopes * gradient[:, None], None
