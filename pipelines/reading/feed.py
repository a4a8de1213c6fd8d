"""Passing images to a backend. A bad image is recorded, and is then replaced or left out."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from hpc.errors import Problem
from pipelines.decoding import conversion, images
from pipelines.decoding.images import BadImage, Sample
from pipelines.pixels import PHOTOS, Pixels
from pipelines.plan import Plan
from pipelines.reading.reader import Found, Indices, Piece, Reader, in_background
from pipelines.stores.interface import Source

ORDERS_AHEAD = 2
LEFT_OUT = -1

_Order = TypeVar("_Order")
_Output = TypeVar("_Output")


@dataclass(frozen=True)
class Picked:
    key: int
    planned: Indices
    indices: Indices
    """The planned indices, with each bad image's replaced by another image's or by LEFT_OUT."""

    samples: list[Sample]
    bad: dict[str, str]
    """What is wrong with each bad image, by its name."""

    first: int = 0
    is_last: bool = True
    """These are as in `Piece`."""


class Feed:
    def __init__(
        self,
        source: Source,
        decodes: Callable[[Sample], bool],
        *,
        stand_ins: Callable[[int, int], Iterable[int]] | None = None,
        block_size: int = 1,
        piece_size: int | None = None,
        pixels: Pixels = PHOTOS,
        plan: Plan | None = None,
    ) -> None:
        """`decodes` says whether the backend can decode a file. `stand_ins` takes a batch's key and
        a position in that batch, and yields the images to try in place of a bad one.

        With a `piece_size`, each batch goes through in pieces of so many images. They are large
        then, so reading them in blocks would save no time and take much memory.
        """
        self._source = source
        self._decodes = decodes
        self._stand_ins = stand_ins
        self._piece_size = piece_size
        self._reader = Reader(source, 1 if piece_size else block_size, pixels, plan)
        self._pixels = pixels

    def run(
        self,
        wanted: Iterable[tuple[int, Indices]],
        prepare: Callable[[Picked], _Order],
        render: Callable[[Iterator[_Order]], Iterator[_Output]],
    ) -> Iterator[tuple[Picked, _Output]]:
        """Yield each batch with its output. Reading and `prepare` run in the background."""

        def prepared(picked: Picked) -> tuple[Picked, _Order]:
            return picked, prepare(picked)

        def handed_over(orders: Iterable[tuple[Picked, _Order]]) -> Iterator[_Order]:
            for picked, order in orders:
                in_flight.append(picked)
                yield order

        in_flight: deque[Picked] = deque()
        fresh = (prepared(self._pick(*read)) for read in self.read(wanted))
        again: Iterator[tuple[Picked, _Order]] = iter(())
        with contextlib.closing(in_background(fresh, ORDERS_AHEAD)) as orders:
            while True:
                try:
                    for output in render(handed_over(chain(again, orders))):
                        yield in_flight.popleft(), output
                    return
                except (RuntimeError, ValueError, BadImage):
                    if not self._note_refused(in_flight):
                        raise
                again = iter([*(prepared(self._pick_again(each)) for each in in_flight), *again])
                in_flight.clear()

    def read(self, wanted: Iterable[tuple[int, Indices]]) -> Iterator[tuple[Piece, Indices, Found]]:
        """Yield each piece of each batch, with its indices and what was found there."""

        def split() -> Iterator[tuple[Piece, Indices]]:
            for key, indices in wanted:
                size = self._piece_size or len(indices)
                for first in range(0, len(indices), size):
                    end = first + size
                    yield Piece(key, first, end >= len(indices)), indices[first:end]

        return self._reader.ahead(split())

    def _pick(self, piece: Piece, planned: Indices, found: Found) -> Picked:
        key, first, is_last = piece
        indices, samples, bad = planned.copy(), [], {}
        for place, sample in enumerate(found):
            if isinstance(sample, BadImage):
                bad[self._source.name(planned[place])] = str(sample)
                indices[place], sample = self._stand_in(key, first + place, bad)
            samples.append(sample)
        return Picked(key, planned, indices, samples, bad, first, is_last)

    def _pick_again(self, picked: Picked) -> Picked:
        piece = Piece(picked.key, picked.first, picked.is_last)
        return self._pick(
            piece, picked.planned, self._reader.now(picked.planned.tolist(), picked.key)
        )

    def _stand_in(self, key: int, place: int, bad: dict[str, str]) -> tuple[int, Sample]:
        if self._stand_ins is None:
            return LEFT_OUT, conversion.blank(self._pixels, encoded=self._source.encoded)
        for index in self._stand_ins(key, place):
            (sample,) = self._reader.now([index], key)
            if not isinstance(sample, BadImage):
                return index, sample
            bad[self._source.name(index)] = str(sample)
        name, reason = next(iter(bad.items()))
        raise Problem(f"nearly all the images are bad, such as {name}: {reason}.\nSee `hpc scan`.")

    def _note_refused(self, batches: Iterable[Picked]) -> bool:
        """Find the files that the backend can't decode, and mark them to be decoded by PIL.

        The backend's error names no file, so each is tried alone. Return whether any was found.

        The other files stay with the backend. Otherwise their pixels would depend on which files
        share a rank's batch, and so on the number of ranks.
        """
        refused = [
            int(index)
            for picked in (batches if self._source.encoded and self._pixels.are_photos else ())
            for index, sample in zip(picked.indices, picked.samples, strict=True)
            if not (images.is_bitmap(sample) or self._decodes(sample))
        ]
        self._reader.by_pil.update(refused)
        return bool(refused)
