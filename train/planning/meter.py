"""Counting the memory and the arithmetic of torch's operators."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_ATTENTION = {
    _aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 4),
}
"""torch has no formula for these. Each has its query's position, and its matrix products."""


class Meter(TorchDispatchMode):
    """Within this, a new tensor's bytes count for as long as it lives, and arithmetic counts
    unless it is recomputed."""

    def __init__(self, left_out: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.flop = 0
        self.peaks = {0: 0}
        """The peak while each number of bytes of gradients was complete."""

        self._complete = 0
        self._known = weakref.WeakSet(each.untyped_storage() for each in left_out)

    @property
    def peak(self) -> int:
        return max(self.peaks.values())

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.namespace == "prim":
            return result
        # Only recomputation turns gradients on within a backward pass.
        if not (torch._C._current_autograd_node() and torch.is_grad_enabled()):
            self.flop += _flop(operator.overloadpacket, args, kwargs or {}, result)
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self._count(each.untyped_storage())
        return result

    def take_gradient(self, parameter: Tensor) -> None:
        """A complete gradient is no activation any more."""
        parameter.grad = None
        self._complete += parameter.nbytes
        self.peaks[self._complete] = self.live

    def _count(self, storage: UntypedStorage) -> None:
        if storage not in self._known:
            self._known.add(storage)
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self.live += size
        self.peaks[self._complete] = max(self.peaks[self._complete], self.live)


def _flop(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    if operator in _ATTENTION:
        at, products = _ATTENTION[operator]
        return int(2 * products * args[at].numel() * args[at + 1].shape[-2])
    if operator is _aten.convolution_backward and not args[7]:  # torch's formula misses groups.
        return int(2 * args[0].numel() * args[2].shape[1:].numel() * sum(args[-1][:2]))
    formula = flop_counter.flop_registry.get(operator)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
