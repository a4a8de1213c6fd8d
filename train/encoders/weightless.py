"""Building a model of any size in seconds, with parameters that have shapes and no values."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only


@contextlib.contextmanager
def parameters(least_bytes: int = 0) -> Iterator[None]:
    """Within this, each new parameter of that size goes to the meta device.

    Other tensors keep their values, since a model's code may read them as it is built.
    """

    def replaced(module: nn.Module, name: str, real: nn.Parameter) -> Any:
        if real.is_meta or nn.parameter.is_lazy(real) or real.nbytes < least_bytes:
            return real
        return nn.Parameter(real.to("meta"), real.requires_grad)

    with register_module_parameter_registration_hook(replaced), _MetaSpreads():
        yield


class _MetaSpreads(TorchDispatchMode):
    """An operator that is given one meta tensor runs on the meta device."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if tree_any_only(Tensor, lambda x: x.is_meta, args):
            args = tree_map_only(Tensor, lambda x: x.to("meta"), args)
        return operator(*args, **kwargs or {})
