"""Drop-path that computes only the rows that it keeps, with fixed shapes.

A row is one view of an image, and the rows of the global batch are numbered. Row r is kept if
frac(r * share + u) < share. Each run of 64 rows draws its own u, for each step and branch. So a row
is kept by the right chance whichever rank it is on, and a run keeps its share to within one row.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from train.encoders.blocks import blocks_in, class_of
from train.encoders.dropout import STEPS, Dice, from_host, rate_of

RUN = 64
"""With one u for a whole batch, rows would drop the same branches as many others."""

_KNOWN = {
    "train.Block", "timm.Block", "timm.EvaBlock", "transformers.Dinov2Layer",
    "transformers.Dinov2WithRegistersLayer", "transformers.DINOv3ViTLayer",
}  # fmt: skip
"""These blocks add two branches, which start at `norm1` and `norm2`, and end in drop-path."""


def skip_dropped_rows(model: nn.Module, dice: Dice) -> None:
    """Other kinds of block go on computing every row. The weights keep their names."""
    found = [(block, ends) for block in blocks_in(model) if (ends := _ends_of(block))]
    rates = {rate_of(layer) for _, ends in found for layer in ends.values()}
    for block, ends in found:
        norms: list[Any] = [block.get_submodule(name) for name in ("norm1", "norm2")]
        for norm in norms:
            # The compiler would tell blocks apart by a hook or a `forward` of their norms' own.
            norm.__class__ = _taking_rows(class_of(norm))
        rows = KeptRows(next(iter(ends.values())), norms, dice, rate_varies=len(rates) > 1)
        for name in ends:
            block.set_submodule(name, rows)
        block.forward = partial(rows.run_block, block.forward)


class _TakesRows(nn.Module):
    """Makes the norm at the start of a branch pass on only some rows."""

    rows: Tensor | None = None

    def forward(self, tokens: Tensor) -> Any:
        return super().forward(tokens if self.rows is None else tokens.index_select(0, self.rows))


@cache
def _taking_rows(kind: type) -> type[nn.Module]:
    return type(kind.__name__, (_TakesRows, kind), {})


class KeptRows(nn.Module):
    """Takes the place of a block's drop-path, and puts each branch's rows back among the others.

    The host chooses them before the block runs, so the compiler sees only a few more tensors.
    """

    def __init__(
        self, layer: nn.Module, norms: list[Any], dice: Dice, *, rate_varies: bool
    ) -> None:
        super().__init__()
        self.layer, self._norms, self._dice, self._rate_varies = layer, norms, dice, rate_varies
        self._share = max(1, round((1 - rate_of(layer)) * STEPS))
        self._chosen: list[tuple[Tensor, Tensor]] = []
        """For each branch, the rows to compute and their weights. A spare row's weight is 0."""

        self.train(layer.training)

    def run_block(
        self, forward: Callable[..., Any], tokens: Tensor, *args: Any, **more: Any
    ) -> Any:
        self._chosen, self._count, self._branch = [], len(tokens), 0
        if self.training and len(tokens) % len(self._dice.places) == 0:
            others = [x for x in tree_leaves((args, more)) if isinstance(x, Tensor)]
            # An argument for each row, such as the places of MAE's patches, needs all the rows.
            skips = all(x.shape[:1] != tokens.shape[:1] for x in others)
            self._chosen = [self._choose(tokens, skips=skips) for _ in self._norms]
        for branch, norm in enumerate(self._norms):
            norm.rows = self._chosen[branch][0] if self._chosen else None
        return forward(tokens, *args, **more)

    def forward(self, computed: Tensor) -> Any:
        if not self._chosen:
            return self.layer(computed)
        rows, weights = self._chosen[self._branch]
        self._branch += 1
        scaled = computed * weights[:, None, None]
        return scaled.new_zeros(self._count, *scaled.shape[1:]).index_copy_(0, rows, scaled)

    def _choose(self, tokens: Tensor, *, skips: bool) -> tuple[Tensor, Tensor]:
        places, share = self._dice.places, self._share
        views = len(tokens) // len(places)
        numbers = _row_numbers(places, views)
        kept = (numbers * share + self._dice.shared(numbers // RUN)) % STEPS < share
        rows = np.arange(len(kept))
        if skips:
            rows = np.argsort(~kept, kind="stable")[: most_kept(places, views, share)]
        weights = from_host(kept[rows] * (STEPS / share), tokens.device).to(tokens.dtype)
        chosen = from_host(rows, tokens.device), weights
        if self._rate_varies or places.step > 1:  # All blocks and chunks then share compiled code.
            for each in chosen:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return chosen


@cache
def most_kept(places: range, views: int, share: int) -> int:
    """Return the most rows that any draw keeps of these images' views."""
    numbers, total = _row_numbers(places, views), 0
    for run in np.unique(numbers // RUN):
        phases = numbers[numbers // RUN == run] * share
        # A draw keeps the phases within a window, and the fullest window starts at one of them.
        total += int(((phases - phases[:, None]) % STEPS < share).sum(1).max())
    return total


def _row_numbers(places: range, views: int) -> NDArray[np.int64]:
    images = np.arange(places.start, places.stop, places.step)
    return (images[:, None] * views + np.arange(views)).ravel()


def _ends_of(block: nn.Module) -> dict[str, nn.Module]:
    """Return a block's drop-path layers by name, if it can leave out the rows that they drop."""
    kind = class_of(block)
    if f"{kind.__module__.partition('.')[0]}.{kind.__name__}" not in _KNOWN:
        return {}
    ends = {name: x for name, x in block.named_children() if name.startswith("drop_path")}
    rates = {rate_of(each) * getattr(each, "scale_by_keep", True) for each in ends.values()}
    others = [each for each in block.modules() if each not in ends.values()]
    is_plain = len(rates) == 1 and 0 < min(rates) < 1 and hasattr(block, "norm2")
    return ends if is_plain and not any(map(_needs_every_row, others)) else {}


def _needs_every_row(layer: nn.Module) -> bool:
    """Dropout finds an image's rows by their position. Some layers hold its rate as a number."""
    numbers = [x for name, x in vars(layer).items() if "drop" in name and isinstance(x, float)]
    return isinstance(layer, _BatchNorm | nn.Conv2d) or any([rate_of(layer), *numbers])
