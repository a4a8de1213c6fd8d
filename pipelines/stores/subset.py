"""Some of another source's images."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.conversion import Content
from pipelines.stores.interface import Source


class Subset(Source):
    def __init__(self, whole: Source, chosen: NDArray[np.int64]) -> None:
        self.whole, self.chosen = whole, chosen
        self.take_after(whole)
        self.labels = whole.labels[chosen]
        if whole.chunks:
            starts = np.unique(np.searchsorted(chosen, whole.chunks.starts))
            self.chunks = whole.chunks._replace(starts=starts[starts < len(chosen)])

    def name(self, index: int) -> str:
        return self.whole.name(int(self.chosen[index]))

    def fetch(self, indices: Sequence[int]) -> list[Content]:
        return self.whole.fetch(self.chosen[list(indices)].tolist())

    def fetch_original(self, index: int) -> Content | None:
        return self.whole.fetch_original(int(self.chosen[index]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.whole.fingerprint().encode() + self.chosen.tobytes())
        return digest.hexdigest()[:16]
