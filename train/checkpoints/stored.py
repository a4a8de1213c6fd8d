"""What a checkpoint holds. It is mapped into memory, so only the tensors that are used are read.

A checkpoint is a tree of tensors and plain values. Each part of a sharded one has that same tree,
with one rank's rows of each sharded tensor. Only the first part has the other values.
"""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from hpc.process import heartbeat
from hpc.storage import checkpoint_files, files
from pipelines.plan import PLAN_VERSION
from train.distributed.parallel import Piece

FORMAT_VERSION = 3
"""Version 1 has the optimiser's state by position, and 2 by name. Version 3 is 2 in parts."""

BYTES_AT_ONCE = 2**24


def write(path: Path, state: dict[str, Any], part: int | None = None) -> None:
    """Write a whole checkpoint, or one part of it."""
    heading = {"format_version": 2 if part is None else 3, "plan_version": PLAN_VERSION}
    own = tree_map(lambda x: x.rows if isinstance(x, Piece) else None if part else x, state)
    torch.save(heading | own, content := io.BytesIO())
    with files.replacing(path) as file, content.getbuffer() as whole:
        for start in range(0, len(whole), BYTES_AT_ONCE):
            file.write(whole[start : start + BYTES_AT_ONCE])
            if start:  # A slow save is not a stall.
                heartbeat.beat("saving", alone=True)


def read(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """`content` has the bytes of a single file, if another rank has read it."""
    sources = [io.BytesIO(content)] if content else checkpoint_files.files_of(path)
    first, *others = (
        torch.load(each, map_location="cpu", weights_only=True, mmap=not content)
        for each in sources
    )
    files.check_version(path, first.get("format_version"), FORMAT_VERSION)
    files.check_version(path, first.get("plan_version"), PLAN_VERSION)
    return dict(tree_map(_joined, first, *others) if others else first)


def _joined(*leaves: Any) -> Any:
    return Joined(leaves) if isinstance(leaves[-1], Tensor) else leaves[0]


class Joined(Tensor):
    """A tensor whose rows lie in several parts. Each operator joins them for just that moment."""

    pieces: Sequence[Tensor]

    def __new__(cls, pieces: Sequence[Tensor]) -> "Joined":
        shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
        joined = Tensor._make_wrapper_subclass(cls, shape, dtype=pieces[0].dtype)
        joined.pieces = pieces
        return joined

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.slice.Tensor and args[1] == 0 and len(args) == 4:
            return args[0].rows(*args[2:])
        args, kwargs = tree_map_only(cls, lambda x: x.rows(0, len(x)), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def rows(self, start: int, stop: int) -> Tensor:
        start, stop, _ = slice(start, stop).indices(len(self))
        firsts = itertools.accumulate(map(len, self.pieces), initial=0)
        pairs = zip(self.pieces, firsts, strict=False)
        return torch.cat([x[max(0, start - first) : max(0, stop - first)] for x, first in pairs])
