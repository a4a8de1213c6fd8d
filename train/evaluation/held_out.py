"""Choosing the images of an evaluation, so that no classifier has seen one that it is scored on.

Images are compared by their pixels, since a copy often has another name and other bytes.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpc.process import heartbeat
from pipelines.decoding import conversion, decoders
from pipelines.decoding.images import BadImage
from pipelines.pixels import Pixels
from pipelines.plan import share, shuffled
from pipelines.reading.reader import Indices
from pipelines.stores import storage
from pipelines.stores.interface import Source
from train.data.sets import Data, renumbered
from train.distributed.world import World
from train.methods import Method

Hashes = NDArray[np.uint64]

BAD = 0
"""The hash of an image that can't be read. It matches no other."""

HASHED_AT_ONCE = 1024
"""After so many images on each rank, the ranks agree on whether to stop."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    bank: Indices
    """The training images that kNN and the probe learn from."""

    queries: Indices
    """The validation images that are scored."""

    left_out: dict[str, int]
    fingerprint: str
    """A hash of the pixels and the labels of both."""


def select(
    data: Data, model: Method, world: World, bank_size: int,
    between_batches: Callable[[], None] = lambda: None, learned: Source | None = None,
) -> Selection:  # fmt: skip
    """All ranks must call this, and they get the same result.

    An image that is in both sets is left out of the bank. If the model is a classifier, it has
    learned that image's label, so the image is left out of the scored ones instead. `learned` is
    what it was trained on, if that is not `data.train`.
    """
    train, val, recipe = data.train, data.val, data.recipe
    assert val is not None

    def hashes_of(source: Source, indices: Indices) -> Hashes:
        return _hashes(source, indices, recipe.views.pixels, world, between_batches)

    queries = np.flatnonzero(val.labels >= 0)
    left_out = {"unlabelled_images": len(val) - len(queries)}
    if recipe.train.targets.kind == "class":
        taught, _ = renumbered(train, model.classes if model.classifies else ())
        is_known = renumbered(val, taught)[1][queries] < len(taught)
        queries, left_out["other_class_images"] = queries[is_known], int((~is_known).sum())
    else:
        bank_size = 0
    scored = hashes_of(val, queries)

    mixed = shuffled(0, 0, len(train))  # Runs with other seeds get the same bank.
    labelled = mixed[train.labels[mixed] >= 0]
    if model.classifies:
        known = hashes_of(train, labelled)
        seen = hashes_of(learned, np.flatnonzero(learned.labels >= 0)) if learned else known
        is_shared = _among(scored, known) | _among(scored, seen)
        queries, scored = queries[~is_shared], scored[~is_shared]
        bank, known = labelled[:bank_size], known[:bank_size]
    else:
        known = _until_enough(labelled, bank_size, scored, lambda some: hashes_of(train, some))
        is_shared = _among(known, scored)
        bank, known = labelled[: len(known)][~is_shared], known[~is_shared]
    if not len(queries) or not (len(bank) or model.classifies):
        raise recipe.nothing_held_out()
    parts = [_fingerprint(val, queries, scored), _fingerprint(train, bank, known)]
    return Selection(
        bank=np.sort(bank),
        queries=queries,
        left_out=left_out | {"shared_images": int(is_shared.sum())},
        fingerprint="-".join(parts if len(bank) else parts[:1]),
    )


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


def _hashes(
    source: Source, indices: Indices, pixels: Pixels, world: World, between: Callable[[], None]
) -> Hashes:
    """The ranks share the work, and read in the source's order, which is the quickest."""
    every_band = tuple(range(pixels.bands)) * (pixels.kind != "rows")
    pixels = replace(pixels, channels=every_band, shape=(), per_image=False, nodata=None)
    order, found = np.argsort(indices), np.empty(len(indices), np.uint64)
    for first in range(0, len(indices), HASHED_AT_ONCE * world.size):
        between()
        places = order[first : first + HASHED_AT_ONCE * world.size]
        mine = indices[places[share(len(places), world.rank, world.size)]].tolist()
        own = _hashes_here(source, mine, pixels, world.threads)
        found[places] = [each for part in world.from_all(own) for each in part]
    return found


def _hashes_here(source: Source, indices: Sequence[int], pixels: Pixels, threads: int) -> list[int]:
    def hashed(run: range) -> list[int]:
        heartbeat.beat("comparing the training and validation images")
        return [_hash(source.fetch([indices[at]])[0], pixels) for at in run]

    return list(storage.in_parallel(hashed, len(indices), 1 if source.in_memory else threads))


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


def _fingerprint(source: Source, indices: Indices, hashes: Hashes) -> str:
    """It depends on neither the order of the images nor the names of their files."""
    labels = source.labels[indices].astype("<i8")
    order = np.lexsort((labels, hashes))
    content = hashes[order].astype("<u8").tobytes() + labels[order].tobytes()
    return hashlib.sha256(content + ascii(list(source.classes)).encode()).hexdigest()[:12]
