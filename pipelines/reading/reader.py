"""Reading a source ahead of its use, on many threads, since shared storage is slow to answer."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipelines.decoding.conversion import Content, sample_of
from pipelines.decoding.images import BadImage, Sample
from pipelines.pixels import PHOTOS, Pixels
from pipelines.plan import Plan
from pipelines.stores import storage
from pipelines.stores.interface import Source

BATCHES_AHEAD = 4

Indices = NDArray[np.int64]
Found = list[Sample | BadImage]
_T = TypeVar("_T")


class Piece(NamedTuple):
    """Consecutive images of a batch. Unless the images are large, a piece is the whole batch."""

    key: int
    first: int
    """The position of its first image in the batch."""

    is_last: bool


class Reader:
    def __init__(
        self, source: Source, block_size: int = 1, pixels: Pixels = PHOTOS, plan: Plan | None = None
    ) -> None:
        """With a `block_size`, a block of neighbours is read whole, and kept while it is in use.
        With a `plan`, the images are read for training."""
        self._source, self._plan = source, plan
        self._block_size = block_size
        self._sample_of = partial(sample_of, pixels=pixels, encoded=source.encoded)
        self._blocks: dict[int, Future[Found]] = {}
        self.by_pil: set[int] = set()
        """The images that the backend has failed to decode."""

    def now(self, indices: Sequence[int], step: int) -> Found:
        source = self._source.in_training(self._plan, step) if self._plan else self._source
        contents = zip(indices, source.fetch(indices), strict=True)
        return [self._sample(index, content) for index, content in contents]

    def ahead(
        self, pieces: Iterable[tuple[Piece, Indices]]
    ) -> Iterator[tuple[Piece, Indices, Found]]:
        """Yield each piece and its indices, together with the images that were read."""
        if self._source.in_memory:
            yield from ((x, indices, self.now(indices.tolist(), x.key)) for x, indices in pieces)
            return
        pool = ThreadPoolExecutor(storage.READERS, "reader")
        begin = self._by_blocks if self._block_size > 1 else self._by_parts
        begun = ((x, indices, begin(pool, indices.tolist(), x.key)) for x, indices in pieces)
        try:
            for piece, indices, found in storage.taken_early(begun, BATCHES_AHEAD):
                yield piece, indices, list(found)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _sample(self, index: int, content: Content) -> Sample | BadImage:
        sample = self._sample_of(content, by_pil=index in self.by_pil)
        # The file may have been mended since it was staged.
        original = self._source.fetch_original(index) if isinstance(sample, BadImage) else None
        return sample if original is None else self._sample_of(original, by_pil=True)

    def _by_parts(
        self, pool: ThreadPoolExecutor, indices: list[int], step: int
    ) -> Iterator[Sample | BadImage]:
        size = -(-len(indices) * BATCHES_AHEAD // storage.READERS)
        starts = range(0, len(indices), size)
        parts = [pool.submit(self.now, indices[at : at + size], step) for at in starts]
        return (found for part in parts for found in part.result())

    def _by_blocks(
        self, pool: ThreadPoolExecutor, indices: list[int], step: int
    ) -> Iterator[Sample | BadImage]:
        length, every = self._block_size, range(len(self._source))
        blocks = self._blocks = {
            block: self._blocks.get(block)
            or pool.submit(self.now, every[block * length :][:length], step)
            for block in dict.fromkeys(index // length for index in indices)
        }
        return (blocks[index // length].result()[index % length] for index in indices)


def in_background(items: Iterator[_T], depth: int) -> Generator[_T, None, None]:
    """Run an iterator on a thread of its own, up to `depth` items ahead."""
    pool = ThreadPoolExecutor(1, "background")
    boxed = ([item] for item in items)  # An empty box marks the end.
    coming = deque(pool.submit(lambda: next(boxed, [])) for _ in range(depth))
    try:
        while box := coming.popleft().result():
            coming.append(pool.submit(lambda: next(boxed, [])))
            yield box[0]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
