"""Building a model that is never whole in memory.

On the meta device, a model would lose the first weights that its own code draws. Here that code
runs as usual, with the same random numbers, but only the parameters in use have their memory.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from train.distributed.collectives import gather_alike

LEAST_BYTES = 2**14
"""A smaller parameter is left alone."""

_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)
"""These make a teacher's parameters, and those of another precision."""


class Stowing(TorchDispatchMode):
    """Within this, a parameter is stowed until an operator needs it: each rank keeps a slice of its
    bytes on `device`, and frees its storage. All ranks must run the same operators.

    Without a device nothing is kept, which is enough for a model that a checkpoint will fill.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self._device = device
        self._in_use: dict[UntypedStorage, None] = {}
        self._stowed: dict[UntypedStorage, tuple[int, Tensor | None]] = {}
        """Each storage's size, and this rank's slice of it."""

    @contextlib.contextmanager
    def of_new_parameters(self) -> Iterator[None]:
        with self, register_module_parameter_registration_hook(self._adopt):
            yield

    def bring_back(self, tensors: Iterable[Tensor]) -> None:
        """Make these whole for good."""
        for storage in _storages(list(tensors)):
            self._bring_back(storage)
            self._in_use.pop(storage, None)

    def end(self) -> None:
        """Bring back all the rest. What no model has any more is freed at once."""
        while self._stowed:
            self._bring_back(next(iter(self._stowed)))
        self._in_use.clear()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = _storages((args, kwargs))
        needed = dict.fromkeys(x for x in given if x in self._stowed or x in self._in_use)
        if needed:
            for storage in (each for each in self._in_use if each not in needed):
                self._stow(storage)
            for storage in needed:
                self._bring_back(storage)
            self._in_use = needed
        result = operator(*args, **kwargs or {})
        if needed and operator in _COPIES and not result.is_meta:
            self._in_use[result.untyped_storage()] = None
        return result

    def _adopt(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if nn.parameter.is_lazy(parameter) or not parameter.is_cpu:
            return
        storage = parameter.untyped_storage()
        if storage.resizable() and storage.nbytes() >= LEAST_BYTES:
            self._in_use[storage] = None
            parameter.detach()  # Any operator on it stows those that came before.

    def _stow(self, storage: UntypedStorage) -> None:
        own = None
        if self._device:
            length = math.ceil(storage.nbytes() / dist.get_world_size())
            mine = _bytes(storage)[dist.get_rank() * length :][:length]
            own = torch.empty(length, dtype=torch.uint8, device=self._device)
            own[: len(mine)] = mine
        self._stowed[storage] = storage.nbytes(), own
        storage.resize_(0)

    def _bring_back(self, storage: UntypedStorage) -> None:
        if storage in self._stowed:
            size, own = self._stowed.pop(storage)
            storage.resize_(size)
            _bytes(storage)[:] = 0 if own is None else gather_alike(own).flatten()[:size].cpu()


def _storages(values: Any) -> Iterator[UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return (each.untyped_storage() for each in tensors if each.layout == torch.strided)


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)
