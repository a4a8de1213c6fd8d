"""Batch norm over the images of several ranks.

With statistics for each rank, the result would depend on the number of ranks, and the model could
find a view's partner by the statistics that the two share.

On a GPU this calls the kernels of torch's SyncBatchNorm. That layer refuses CPU tensors, and at
each call it waits for the GPU, to leave out ranks with no images. Here every rank has some.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from hpc.errors import InputError
from train import batchnorm_cpu
from train.collectives import gather_alike
from train.world import World


def share_statistics(model: nn.Module, scope: str, world: World) -> None:
    """Replace a model's batch norm layers. Their parameters keep their names."""
    if scope not in ("global", "node") or world.size == 1:
        return
    group: Any = None
    if scope == "node":
        hosts = dict.fromkeys(card.host for card in world.cards)
        nodes = [[card.rank for card in world.cards if card.host == host] for host in hosts]
        group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=world.timeout)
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
        self.train(layer.training)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
        y: torch.Tensor = self._shared(x) if self.training else super().forward(x)
        for child in self.children():
            y = child(y)
        return y

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _shared(self, x: torch.Tensor) -> Any:
        return _Normalize.apply(x, self.weight, self.bias, self)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


class _Normalize(torch.autograd.Function):
    """One collective on the way forward, and one on the way back."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None,
        layer: SharedBatchNorm,
    ) -> torch.Tensor:  # fmt: skip
        kernels, x, channels = _kernels(x), _dense(x), x.shape[1]
        mean, inverse_std = kernels.batch_norm_stats(x, layer.eps)
        count = mean.new_full((1,), x.numel() // channels)
        everyone = gather_alike(torch.cat([mean, inverse_std, count]), layer.group)
        means, inverse_stds, counts = (part.contiguous() for part in everyone.split(channels, 1))
        counts = counts.flatten()
        # The first argument only sets the type of the others, which must not be a half one.
        mean, inverse_std = kernels.batch_norm_gather_stats_with_counts(
            means, means, inverse_stds, layer.running_mean, layer.running_var,
            layer.momentum, layer.eps, counts,
        )  # fmt: skip
        context.save_for_backward(x, weight, mean, inverse_std, counts.int())
        context.group = layer.group
        y: torch.Tensor = kernels.batch_norm_elemt(x, weight, bias, mean, inverse_std, layer.eps)
        return y

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, inverse_std, counts = context.saved_tensors
        kernels, d_y, affine = _kernels(x), _dense(gradients[0]), weight is not None
        *sums, d_weight, d_bias = kernels.batch_norm_backward_reduce(
            d_y, x, mean, inverse_std, weight, True, affine, affine
        )
        # Every rank's outputs moved with this rank's inputs, through the statistics.
        totals = torch.stack(sums)
        dist.all_reduce(totals, group=context.group)
        d_x = kernels.batch_norm_backward_elemt(d_y, x, mean, inverse_std, weight, *totals, counts)
        return (d_x, d_weight, d_bias, None) if affine else (d_x, None, None, None)


def _kernels(x: torch.Tensor) -> Any:
    return torch if x.is_cuda else batchnorm_cpu


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()
