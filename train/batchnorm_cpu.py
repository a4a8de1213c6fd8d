"""The five kernels of torch's SyncBatchNorm, for a CPU.

Training does not use them. They are kept because they were released, and programs may call them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, variance = torch.batch_norm_update_stats(wide, None, None, 0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor, means: Tensor, inverse_stds: Tensor, running_mean: Tensor | None,
    running_var: Tensor | None, momentum: float, eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = counts.sum()
    shares = counts[:, None] / total  # Not for a matrix product, which autocast would round.
    mean = (shares * means).sum(0)
    with_eps = (shares * (inverse_stds**-2 + (means - mean) ** 2)).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_((with_eps - eps) * total / (total - 1), momentum)
    return mean, with_eps.rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor,
    eps: float,
) -> Tensor:  # fmt: skip
    return _affine(x, mean, inverse_std if weight is None else weight * inverse_std, bias)


def batch_norm_backward_reduce(
    d_y: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the sums of d_y and of d_y * (x - mean), and the gradients of weight and bias."""
    _, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
        d_y, x, torch.ones_like(mean), None, None, mean, inverse_std, True, 0, [False, True, True]
    )
    return d_bias, d_weight / inverse_std, d_weight, d_bias


def batch_norm_backward_elemt(
    d_y: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None,
    plain_sum: Tensor, centered_sum: Tensor, counts: Tensor,
) -> Tensor:  # fmt: skip
    scale = inverse_std if weight is None else weight * inverse_std
    share = -scale / counts.sum()
    through_statistics = _affine(x, mean, share * centered_sum * inverse_std**2, share * plain_sum)
    return through_statistics.addcmul_(d_y, scale.view(-1, *[1] * (x.ndim - 2)))


def _affine(x: Tensor, mean: Tensor, slope: Tensor, level: Tensor | None) -> Tensor:
    """Return (x - mean) * slope + level, channel by channel, in one pass."""
    return F.batch_norm(x, mean, torch.zeros_like(mean), slope, level, eps=1.0)
