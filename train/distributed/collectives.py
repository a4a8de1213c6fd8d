"""Collectives that work alike on gloo and NCCL, even if the ranks hold unequal numbers of rows."""

from typing import Any

import torch
import torch.distributed as dist

from pipelines.plan import share

# torch 2.13 renamed it.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

_as_one_of_many = False


def act_as_one_of_many() -> None:
    """Make a single rank run the code of several, collectives included, so that it can be timed."""
    global _as_one_of_many
    _as_one_of_many = True


def is_alone() -> bool:
    """Whether this rank may skip the collectives."""
    return dist.get_world_size() == 1 and not _as_one_of_many


def gather_rows(rows: torch.Tensor, total: int) -> torch.Tensor:
    """Join every rank's `share` of `total` rows, in order of rank. Gradient flows back."""
    gathered: torch.Tensor = rows if is_alone() else _GatherRows.apply(rows, total)
    return gathered


def gather_alike(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Stack a tensor of one shape from every rank. A list of outputs would cost a copy for each."""
    gathered = tensor.new_empty(dist.get_world_size(group) * tensor.numel())
    _all_gather_single(gathered, tensor.flatten(), group)
    return gathered.view(-1, *tensor.shape)


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a tensor over all ranks in place, and return it."""
    if not is_alone():
        dist.all_reduce(tensor)
    return tensor


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of a tensor over all ranks. Gradient flows back."""
    summed: torch.Tensor = tensor if is_alone() else _Total.apply(tensor)
    return summed


def my_share(total: int) -> slice:
    return share(total, dist.get_rank(), dist.get_world_size())


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return sum_over_ranks(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return sum_over_ranks(gradients[0].clone(memory_format=torch.contiguous_format))


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, total: int) -> torch.Tensor:
        world_size = dist.get_world_size()
        shares = [share(total, rank, world_size) for rank in range(world_size)]
        lengths = [part.stop - part.start for part in shares]
        padded = rows.new_zeros((max(lengths), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = gather_alike(padded)
        if total % world_size == 0:
            return parts.flatten(0, 1).clone()
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Every rank's loss depends on this rank's rows, so their gradient is the sum over ranks.
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed[my_share(len(summed))], None
