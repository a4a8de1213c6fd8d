"""A model's blocks, which are the units that are recomputed, compiled and sharded one by one."""

import itertools
from collections.abc import Iterator

from torch import nn


def blocks_in(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of any library's model, in order. None of them lies inside another.

    A block is a numbered module whose weights lie in several layers, and which has no list of such
    modules itself. So a stage is no block, and neither is one layer of an MLP.
    """
    return list(dict.fromkeys(_blocks_below(model)))


def freeze_all_but_the_last(encoder: nn.Module, count: int) -> None:
    """Only the last blocks and what follows them stay trained. With no more blocks, all does."""
    if len(blocks := blocks_in(encoder)) > count:
        for module in itertools.takewhile(lambda x: x is not blocks[-count], encoder.modules()):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


def class_of(module: nn.Module) -> type:
    """Return a module's own class. Sharding gives each block a subclass of that."""
    return next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


def _blocks_below(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        inner = list(_blocks_below(child))
        is_listed = isinstance(module, nn.Sequential | nn.ModuleList)
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_repeated = len(inner) > 1 and len({*map(class_of, inner)}) == 1
        if is_listed and is_called and not is_repeated and _layers_with_weights(child) > 1:
            yield child
        else:
            yield from inner


def _layers_with_weights(module: nn.Module) -> int:
    return sum(any(True for _ in layer.parameters(recurse=False)) for layer in module.modules())
