"""Batch norm over the images of several ranks.

With statistics for each rank, the result would depend on the number of ranks, and the model could
find a view's partner by the statistics that the two share.

torch's SyncBatchNorm refuses CPU tensors, waits for the GPU at each call, and cuts a compiled model
into a graph for each layer. This one is made of operators that every device has and that the
compiler can fuse, and its collectives are part of the graph.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hpc.errors import InputError
from train.distributed import collectives
from train.distributed.world import World

# These operators have kept their names since torch 2.11. Their Python wrappers have not.
_traceable = torch.ops._c10d_functional


def share_statistics(model: nn.Module, scope: str, world: World) -> None:
    """Replace a model's batch norm layers. Their parameters keep their names."""
    has_layers = any(isinstance(layer, _BatchNorm) for layer in model.modules())
    if scope not in ("global", "node") or collectives.is_alone() or not has_layers:
        return
    # In DDP's group, each of our collectives would queue behind a bucket of gradients.
    teams: dict[str, list[int]] = {}
    for card in world.cards:
        teams.setdefault(card.host if scope == "node" else "all", []).append(card.rank)
    group, _ = dist.new_subgroups_by_enumeration(
        list(teams.values()), timeout=world.timeout, group_desc="batch norm"
    )
    assert isinstance(group, dist.ProcessGroup)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, _BatchNorm):
            # timm's BatchNormAct2d goes on through its children, as ours does.
            known = type(layer).forward is _BatchNorm.forward or hasattr(layer, "act")
            if not (known or isinstance(layer, nn.SyncBatchNorm)) or layer.momentum is None:
                raise InputError(
                    f"{name} is a batch norm that can't be shared: {layer}.\n"
                    "Pass train.batch_norm=gpu."
                )
            model.set_submodule(name, SharedBatchNorm(layer, group))


def copy_buffers_of_rank_zero(model: nn.Module) -> None:
    """Where the statistics are not global, this makes every rank score the model that is saved."""
    for buffer in model.buffers():
        buffer.data = buffer.contiguous()  # NCCL refuses any other, and gloo garbles it.
        dist.broadcast(buffer, src=0)


class SharedBatchNorm(_BatchNorm):
    def __init__(self, layer: _BatchNorm, group: dist.ProcessGroup | None) -> None:
        super().__init__(
            layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats
        )
        for name, part in (
            *layer.named_parameters(recurse=False),
            *layer.named_buffers(recurse=False),
            *layer.named_children(),
        ):
            setattr(self, name, part)
        self.group = group
        # The compiler takes a group by its name.
        members: Any = group or dist.group.WORLD
        self._group_name, self._group_size = members.group_name, members.size()
        self.train(layer.training)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self._shared(x) if self.training else super().forward(x)
        for child in self.children():
            y = child(y)
        return y

    def _shared(self, x: Tensor) -> Any:
        with torch.no_grad():
            mean, variance, count = _statistics(x, self._group_name, self._group_size)
            if self.running_mean is not None and self.running_var is not None:
                assert self.momentum is not None
                assert self.num_batches_tracked is not None
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(variance * count / (count - 1), self.momentum)
                self.num_batches_tracked.add_(1)
            inverse_std = (variance + self.eps).rsqrt()
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        bias = torch.zeros_like(mean) if self.bias is None else self.bias
        return _Normalize.apply(x, weight, bias, mean, inverse_std, count, self._group_name)

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _statistics(x: Tensor, group: str, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean and variance over all ranks, and the number of its values.

    The number is a float, which rounds where an integer would overflow.
    """
    mean, variance = _own_statistics(x)
    own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
    everyone = _traceable.wait_tensor(_traceable.all_gather_into_tensor(own[None], ranks, group))
    means, variances, counts = everyone.unbind(1)
    count = counts.sum(0)
    shares = counts / count
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean) ** 2)).sum(0), count


class _Normalize(torch.autograd.Function):
    """Normalise with given statistics. The backward pass also follows the path through them."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor,
        count: Tensor, group: str,
    ) -> Tensor:  # fmt: skip
        context.save_for_backward(x, weight, mean, inverse_std, count)
        context.group = group
        return _affine(x, mean, weight * inverse_std, bias)

    @staticmethod
    def backward(context: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, count = context.saved_tensors
        _, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            d_y, x, weight, None, None, mean, inverse_std, True, 0.0, [False, True, True]
        )
        # Every rank's outputs moved with this rank's inputs, through the statistics.
        own = torch.stack([d_weight, d_bias])
        sums = _traceable.wait_tensor(_traceable.all_reduce(own, "sum", context.group))
        scale = weight * inverse_std
        by_variance, by_mean = (sums * (-scale / count)).unbind()
        d_x = _affine(x, mean, by_variance * inverse_std, by_mean)
        return d_x.addcmul_(d_y, _by_channel(scale, x)), d_weight, d_bias, None, None, None, None


# The two functions below each have two spellings of the same arithmetic. The compiler fuses the
# plain one with its neighbours. Without it, that one would make fp32 copies of `x`, so they call
# one of torch's batch norm kernels.


def _own_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance on this rank, in fp32 at least."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(x.to(wide), [0, *range(2, x.ndim)], correction=0)
        return mean, variance
    # On a CPU, the results take their type from these running statistics.
    unused = x.new_zeros(2, x.shape[1], dtype=wide)
    return torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)


def _affine(x: Tensor, mean: Tensor, slope: Tensor, level: Tensor) -> Tensor:
    """Return (x - mean) * slope + level, channel by channel."""
    if torch.compiler.is_compiling():
        # With `x - mean` in the graph, the compiler would keep it in fp32 for the backward pass.
        y = x * _by_channel(slope, x) + _by_channel(level - mean * slope, x)
        # If a compiled autograd function ends in a `to` that does nothing, torch 2.11 gives it a
        # gradient of zero.
        return y if y.dtype == x.dtype else y.to(x.dtype)
    return F.batch_norm(x, mean, torch.zeros_like(mean), slope, level, eps=1.0)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
