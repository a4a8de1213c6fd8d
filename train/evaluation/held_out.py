"""Choosing the images of an evaluation, so that no classifier has seen one that it is scored on.

Images are compared by their pixels, since a copy often has another name and other bytes.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpc.errors import InputError
from hpc.process import heartbeat
from pipelines.decoding import conversion, decoders
from pipelines.decoding.images import BadImage
from pipelines.decoding.masks import NO_CLASS
from pipelines.formats import Split
from pipelines.pixels import Pixels
from pipelines.plan import share, shuffled
from pipelines.reading.reader import Indices
from pipelines.stores import storage
from pipelines.stores.interface import Source
from pipelines.stores.tiles.source import Tiles
from train.data.scored_sets import ScoredSet, renumbered
from train.distributed.world import World
from train.methods import Method
from train.settings.recipe import TrainingRecipe

Hashes = NDArray[np.uint64]
_T = TypeVar("_T")

BAD = 0
"""The hash of an image that can't be read. It matches no other."""

HASHED_AT_ONCE = 1024
"""After so many images on each rank, the ranks agree on whether to stop."""

MOST_MASK_VALUES = 1000


@dataclass(frozen=True, kw_only=True)
class Selection:
    set: ScoredSet
    bank: Indices
    """The training images that kNN and the probe learn from."""

    queries: Indices
    """The validation images that are scored, in order."""

    hashes: Hashes
    """Those of the queries."""

    counts: dict[str, int]
    """How many images were left out for each reason, and how many the run has trained on."""

    bad: dict[str, str]
    """What is wrong with each bad mask, by its image's name."""

    mask_values: NDArray[np.int64]
    """The values that the masks have, in order. They are the classes."""

    fingerprint: str
    """A hash of the pixels and the labels of the queries and of the bank."""


@dataclass
class Selector:
    """All ranks must call it alike, and they get the same results."""

    recipe: TrainingRecipe
    model: Method
    world: World
    learned: Source | None
    """What the model was trained on, if that is at hand."""

    between_batches: Callable[[], None] = lambda: None

    def select(self, scored: ScoredSet, bank_size: int) -> Selection:
        """An image that is in both splits is left out of the bank. If a classifier has learned its
        label, it is left out of the scored ones instead."""
        train, val, pixels = scored.train, scored.val, scored.pixels or self.recipe.views.pixels
        has_a_head = self.model.classifies and not scored.name
        queries = np.flatnonzero(scored.has_label("val"))
        counts = {"unlabelled_images": len(val) - len(queries)}
        if scored.targets.kind == "class":
            taught, _ = renumbered(train, self.model.classes if has_a_head else ())
            is_known = renumbered(val, taught)[1][queries] < len(taught)
            queries, counts["other_class_images"] = queries[is_known], int((~is_known).sum())
        elif has_a_head:
            bank_size = 0
        elif scored.masks:
            bank_size = min(bank_size, self.recipe.eval.bank_patches)
        hashes = self._hashes(val, queries, pixels)

        mixed = shuffled(0, 0, len(train))  # Runs with other seeds get the same bank.
        labelled = mixed[scored.has_label("train")[mixed]]
        is_seen = _among(hashes, self._labels_learned)
        if has_a_head:
            is_learned = train is self.learned
            known = self._labels_learned if is_learned else self._hashes(train, labelled, pixels)
            is_seen |= _among(hashes, known)
            bank, known, shared = labelled[:bank_size], known[:bank_size], 0
        else:
            known = _until_enough(
                labelled, bank_size, hashes[~is_seen], lambda x: self._hashes(train, x, pixels)
            )
            is_shared = _among(known, hashes[~is_seen])
            bank, known = labelled[: len(known)][~is_shared], known[~is_shared]
            shared = int(is_shared.sum())
        queries, hashes = queries[~is_seen], hashes[~is_seen]
        counts["shared_images"] = shared + int(is_seen.sum())
        if not len(queries) or not (len(bank) or has_a_head):
            own = next((x for x in self.recipe.for_each_set() if x.set_name == scored.name), None)
            with (own or self.recipe).with_its_keys():
                raise (own or self.recipe).nothing_held_out()
        if scored.name and self.learned and not self.model.classifies:
            counts["pretrained_images"] = _count_in(self.learned, val, queries)

        values, bad = {NO_CLASS}, dict[str, str]()
        truth, taught_as = val.labels[queries], train.labels[bank]
        if scored.masks:
            truth = self._mask_hashes(scored, "val", queries, values, bad)
            taught_as = self._mask_hashes(scored, "train", bank, values, bad)
            queries, hashes, truth = (each[truth != BAD] for each in (queries, hashes, truth))
            bank, known, taught_as = (each[taught_as != BAD] for each in (bank, known, taught_as))
        parts = [_fingerprint(val, truth, hashes), _fingerprint(train, taught_as, known)]
        return Selection(
            set=scored,
            bank=np.sort(bank),
            queries=queries,
            hashes=hashes,
            counts=counts,
            bad=bad,
            mask_values=np.array(sorted(values)[1:], np.int64),
            fingerprint="-".join(parts if len(bank) else parts[:1]),
        )

    @cached_property
    def _labels_learned(self) -> Hashes:
        """The images whose labels the model has been trained on, in the bank's order."""
        if not (self.learned and self.model.classifies):
            return np.empty(0, np.uint64)
        mixed = shuffled(0, 0, len(self.learned))
        labelled = mixed[self.learned.labels[mixed] >= 0]
        return self._hashes(self.learned, labelled, self.recipe.views.pixels)

    def _hashes(self, source: Source, indices: Indices, pixels: Pixels) -> Hashes:
        every_band = tuple(range(pixels.bands)) * (pixels.kind != "rows")
        pixels = replace(pixels, channels=every_band, shape=(), per_image=False, nodata=None)
        found = self._of_each(source, indices, lambda at: _hash(source.fetch([at])[0], pixels))
        return np.array(found, np.uint64)

    def _mask_hashes(
        self, scored: ScoredSet, split: Split, indices: Indices, values: set[int],
        bad: dict[str, str],
    ) -> NDArray[np.int64]:  # fmt: skip
        """Also add the masks' values to `values`, and those that can't be read to `bad`."""
        source = scored.train if split == "train" else scored.val
        own_values, own_bad = set[int](), dict[str, str]()

        def hashed(index: int) -> int:
            try:
                mask = scored.masks[split].read(index)
            except BadImage as reason:
                own_bad[source.name(index)] = f"its mask can't be used: {reason}"
                return BAD
            own_values.update(np.unique(mask)[: MOST_MASK_VALUES + 2].tolist())
            return int.from_bytes(hashlib.sha256(mask.astype("<i4").data).digest()[:7])

        found = np.array(self._of_each(source, indices, hashed), np.int64)
        for their_values, their_bad in self.world.from_all((own_values, own_bad)):
            values |= their_values
            bad |= their_bad
        if len(values) > MOST_MASK_VALUES + 1:
            raise InputError(
                f"the masks of {scored.paths[0]} have over {MOST_MASK_VALUES:,} values, so those "
                "are no classes."
            )
        return found

    def _of_each(self, source: Source, indices: Indices, function: Callable[[int], _T]) -> list[_T]:
        """The ranks share the work, and read in the source's order, which is the quickest."""
        world, order, found = self.world, np.argsort(indices), list[_T]()
        for first in range(0, len(indices), HASHED_AT_ONCE * world.size):
            self.between_batches()
            some = indices[order[first : first + HASHED_AT_ONCE * world.size]]
            mine = some[share(len(some), world.rank, world.size)].tolist()
            own = _in_threads(function, mine, 1 if source.in_memory else world.threads)
            found += (each for part in world.from_all(own) for each in part)
        return [found[at] for at in np.argsort(order).tolist()]


def _in_threads(function: Callable[[int], _T], indices: Sequence[int], threads: int) -> list[_T]:
    def some(run: range) -> list[_T]:
        heartbeat.beat("comparing the training and validation images")
        return [function(indices[at]) for at in run]

    return list(storage.in_parallel(some, len(indices), threads))


def _count_in(learned: Source, val: Source, queries: Indices) -> int:
    """Return how many queries are files or rows that the run trains on, by their names."""
    by_files = isinstance(learned, Tiles) or isinstance(val, Tiles)

    def name(source: Source, index: int) -> str:
        return os.path.normpath(source.place(index)[0] if by_files else source.name(index))

    whole = learned.whole_files if isinstance(learned, Tiles) else learned
    names = [name(val, index) for index in queries.tolist()]
    spread = np.linspace(0, len(whole) - 1, 1000, dtype=int).tolist()
    start = os.path.commonprefix([name(whole, at) for at in spread])  # noqa: RUF071
    if not (near := {each for each in names if each.startswith(start.rpartition("/")[0])}):
        return 0  # That spares naming millions of images.
    shared = near.intersection(name(whole, at) for at in range(len(whole)))
    return sum(each in shared for each in names)


def _until_enough(
    candidates: Indices, wanted: int, taken: Hashes, hashes_of: Callable[[Indices], Hashes]
) -> Hashes:
    """Hash the first candidates, up to the one that makes `wanted` which are not among `taken`."""
    found = np.empty(0, np.uint64)
    while (lacking := wanted - int((~_among(found, taken)).sum())) > 0:
        # Asking for at least a tenth more each time keeps the total cost linear.
        more = candidates[len(found) :][: max(lacking, len(found) // 10)]
        if not len(more):
            return found
        found = np.concatenate([found, hashes_of(more)])
    return found[: np.searchsorted(np.cumsum(~_among(found, taken)), wanted) + 1]


def _among(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    return np.isin(hashes, others[others != BAD])


def _hash(content: conversion.Content, pixels: Pixels) -> int:
    try:
        if isinstance(content, BadImage):
            raise content
        values, _ = conversion.converted(decoders.decode(content, pixels), pixels)
    except BadImage:
        return BAD
    is_bytes = values.dtype.name == pixels.dtype == "uint8"
    digest = hashlib.sha256(repr(values.shape).encode())
    digest.update(np.ascontiguousarray(values, np.uint8 if is_bytes else np.float32).data)
    return int.from_bytes(digest.digest()[:8])


def _fingerprint(source: Source, labels: NDArray[Any], hashes: Hashes) -> str:
    """It depends on neither the order of the images nor the names of their files."""
    order = np.lexsort((labels, hashes))
    content = hashes[order].astype("<u8").tobytes() + labels[order].astype("<i8").tobytes()
    return hashlib.sha256(content + ascii(list(source.classes)).encode()).hexdigest()[:12]
