"""Batch norm over the global batch.

With statistics for each rank, the result would depend on the number of ranks, and the model could
find a view's partner by the statistics that the two share.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def make_global(model: nn.Module, device: torch.device) -> None:
    """Replace a model's batch norm layers. Their parameters keep their names."""
    if dist.get_world_size() == 1:
        return
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)  # in place, for a model with children
        return
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, _BatchNorm):
                replacement = CpuSyncBatchNorm(layer.num_features, layer.eps, layer.momentum)
                replacement.load_state_dict(layer.state_dict(), assign=True)
                setattr(parent, name, replacement)


class CpuSyncBatchNorm(_BatchNorm):
    """What torch's SyncBatchNorm does, for the CPU tensors that it refuses."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert self.running_mean is not None
        assert self.running_var is not None
        if not self.training:
            return F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        with torch.no_grad():
            mean, variance, count = _global_moments(x, self.weight.dtype)
            assert self.momentum is not None
            assert self.num_batches_tracked is not None
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
            self.num_batches_tracked += 1
        y: torch.Tensor = _Normalize.apply(
            x, self.weight, self.bias, mean, variance, count, self.eps
        )
        return y


def _sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """For so few numbers, gloo's all_gather takes half the time of its all_reduce."""
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts).sum(0)


def _global_moments(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return each channel's mean and variance over all ranks, and how many values it has."""
    mean, variance = (m.double() for m in torch.batch_norm_update_stats(x.to(dtype), None, None, 0))
    # In fp64, where taking the square of the mean away again loses nothing that matters.
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    sums = _sum_over_ranks(moments * (x.numel() // len(mean)))
    mean, square = sums[1:] / sums[0]
    return mean.to(dtype), (square - mean**2).clamp(min=0).to(dtype), int(sums[0, 0])


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor,
        mean: torch.Tensor, variance: torch.Tensor, count: int, eps: float,
    ) -> torch.Tensor:  # fmt: skip
        context.save_for_backward(x, weight, mean, variance)
        context.count, context.eps = count, eps
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, variance = context.saved_tensors
        # First as if the statistics were constants,
        d_x, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            gradients[0], x, weight, mean, variance, None, None, False, context.eps, [True] * 3
        )
        # then through them: every rank's outputs moved with this rank's inputs.
        sums = _sum_over_ranks(torch.stack([d_weight, d_bias]))
        inverse_std = (variance + context.eps).rsqrt()
        slope, level = sums * (weight * inverse_std / context.count)
        d_x -= F.batch_norm(x, mean, variance, slope, level, eps=context.eps)
        return d_x, d_weight, d_bias, None, None, None, None
