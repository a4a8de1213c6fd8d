"""Some of another source's images."""

import copy
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.conversion import Content
from pipelines.plan import Plan
from pipelines.stores.interface import Source


class Subset(Source):
    def __init__(self, whole: Source, chosen: NDArray[np.int64]) -> None:
        """The subset has only those classes that occur in it."""
        self.take_after(whole)
        if isinstance(whole, Subset):
            chosen = whole.chosen[chosen]
            whole = whole.whole
        self.whole: Source = whole
        self.chosen: NDArray[np.int64] = chosen
        self.files = whole.files
        self.groups = None if whole.groups is None else whole.groups[chosen]
        present, places = np.unique(np.append(whole.labels[chosen], -1), return_inverse=True)
        self.classes = [whole.classes[label] for label in present[1:]]
        self.labels = (places[:-1] - 1).astype(whole.labels.dtype)
        if whole.chunks:
            starts = np.unique(np.searchsorted(chosen, whole.chunks.starts))
            self.chunks = whole.chunks._replace(starts=starts[starts < len(chosen)])

    def name(self, index: int) -> str:
        return self.whole.name(int(self.chosen[index]))

    def place(self, index: int) -> tuple[str, str]:
        return self.whole.place(int(self.chosen[index]))

    def edition(self) -> str | None:
        return self.whole.edition()

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return self.whole.fetch(self.chosen[list(indices)].tolist())

    def in_training(self, plan: Plan, step: int) -> Source:
        drawn = copy.copy(self)
        drawn.whole = self.whole.in_training(plan, step)
        return drawn

    def original(self) -> Source:
        return self.whole.original()

    def fetch_original(self, index: int) -> Content | None:
        return self.whole.fetch_original(int(self.chosen[index]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.whole.fingerprint().encode() + self.chosen.tobytes())
        return digest.hexdigest()[:16]


def whole_of(source: Source) -> Source:
    return source.whole if isinstance(source, Subset) else source
