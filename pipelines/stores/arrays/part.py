"""One array or table of a store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pipelines.stores.labels import Labels


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str
    rows: int
    row_bytes: float
    read: Callable[[int, int], Any]
    """It returns the rows from a start to an end, each an array or a file's bytes."""

    chunk_starts: Sequence[int] = ()
    """Without chunks, any row can be read alone at no loss."""

    file: str = ""
    """The file that holds the rows. Without one, each row is a file."""

    row_names: Sequence[str] = ()
    """Without names, the rows are numbered."""

    encoded: bool = False
    labels: Labels | None = None
