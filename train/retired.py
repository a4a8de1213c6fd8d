"""Released functions that nothing of ours calls any more. `hpc.old_names` gives their old paths.

They are kept because users' programs may call them.
"""

import torch
from torch import Tensor, nn

from pipelines.config import ViewsConfig
from pipelines.reading.feed import Picked
from pipelines.rendering.foveation import Floats, Scene, Warp, fixed_gaze, random_gaze
from train.distributed.batchnorm import _affine

HEADROOM, COPIES_OF_WEIGHTS = 0.8, 4


def random_scene(config: ViewsConfig, picked: Picked, warp: Warp, uniforms: Floats) -> Scene:
    return random_gaze(config, uniforms).scene(config, picked, warp)


def fixed_scene(config: ViewsConfig, picked: Picked, warp: Warp) -> Scene:
    return fixed_gaze(config, len(picked.indices)).scene(config, picked, warp)


def activations_per_view(model: nn.Module, config: ViewsConfig) -> int:
    """Count the values that a forward pass keeps for the backward pass, for each further view."""

    def kept(views: int) -> int:
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            saved[tensor.data_ptr()] = tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            model(torch.zeros(views, config.channels, config.size, config.size))
        return sum(tensor.numel() for tensor in saved.values())

    return kept(3) - kept(2)


# The rest are the five kernels of torch's SyncBatchNorm, written for a CPU.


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
    slope = inverse_std if weight is None else weight * inverse_std
    return _affine(x, mean, slope, torch.zeros_like(mean) if bias is None else bias)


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
