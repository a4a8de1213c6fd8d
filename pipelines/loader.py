"""The loader reads and renders one rank's share of each batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from pipelines.config import ViewsConfig
from pipelines.plan import Plan, share
from pipelines.reading.feed import LEFT_OUT, Feed, Picked
from pipelines.reading.reader import Indices
from pipelines.rendering import backends, delivery, finishing, pieces
from pipelines.rendering.foveation import Scene, pyramid_sides
from pipelines.rendering.interface import Order, OrderShape
from pipelines.rendering.orders import Chooser
from pipelines.stores.interface import Source

Wanted = Iterable[tuple[int, Indices]]
"""The key and the images of each batch."""


@dataclass(frozen=True)
class Batch:
    views: torch.Tensor
    """float32, shaped (images * views, channels, size, size) and channels-last in memory.

    An image's views are neighbours: with two, rows 2i and 2i + 1 are a positive pair. With
    `views.kind=none`, each view has the shape of a row.
    """

    indices: Indices
    """The index of each image, after bad ones were replaced or left out."""

    bad: dict[str, str]
    """What is wrong with each bad image, by its name."""

    groups: dict[str, torch.Tensor] = field(default_factory=dict)
    """The views of each of `views.groups`, laid out like the main ones."""


@dataclass(frozen=True, kw_only=True)
class Loader:
    source: Source
    config: ViewsConfig
    backend: str
    device: torch.device
    threads: int
    destination: torch.device | None = None
    """The device that batches are sent to, if it is not the one that renders them."""

    transform: finishing.Transform | None = None
    """The function that `views.transform` names."""

    first_edition: bool = False
    """Whether the run began with opencv's earlier resize, whose rounding it then keeps."""

    def training(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Batch]:
        """Yield a global rank's share of each step's batch."""
        return self._batches(plan, *self._planned(plan, steps, rank, world_size))

    def centered(self, indices: Indices, batch_size: int) -> Iterator[Batch]:
        """Yield these images in order with no random augmentation, and leave the bad ones out."""
        wanted = [(at, indices[at : at + batch_size]) for at in range(0, len(indices), batch_size)]
        own = replace(self, config=self.config.scored)
        return map(_without_bad, own._batches(None, own._feed(), wanted, batch_size))

    def scenes(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Scene]:
        """Yield the images of `training` decoded, for the caller to choose where to look."""
        feed, wanted, images = self._planned(plan, steps, rank, world_size)
        chooser = Chooser(self.config, plan)
        shape = replace(self._shape(chooser, images), levels=pyramid_sides(self.config))
        pyramids = partial(backends.load(self.backend).pyramids, shape=shape)
        decoded = feed.run(wanted, lambda picked: Order(picked.samples, None), pyramids)
        for picked, warp in pieces.joined(decoded, pieces.join_warps):
            gaze = chooser.gaze(picked)
            planned = gaze.points, gaze.angles
            yield Scene(self.config, picked.indices, picked.bad, gaze.mirrored, planned, warp)

    @cached_property
    def piece_size(self) -> int | None:
        """How many images go through at a time, if they are too large for a whole batch to."""
        return pieces.images_in_a_piece(self.source, self.config.pixels)

    def _batches(
        self, plan: Plan | None, feed: Feed, wanted: Wanted, images: int
    ) -> Iterator[Batch]:
        """Read, choose, render, send and finish. Views for scoring have no plan."""
        chooser = Chooser(self.config, plan)
        shape, are_rows = self._shape(chooser, images), self.config.kind == "none"
        render = _as_they_are if are_rows else backends.load(self.backend).render
        in_pieces = feed.run(wanted, chooser.order, partial(render, shape=shape))
        rendered = pieces.joined(in_pieces, pieces.join_views)

        destination = self.destination or self.device
        on_host = are_rows or backends.BACKENDS[self.backend].on_host or self.device.type == "cpu"
        if destination.type == "cuda" and on_host:
            rendered = delivery.uploaded(rendered, destination)
        names = list(self.config.by_group())
        for picked, output in rendered:
            groups = [output] if are_rows else list(_groups_in(output, shape))
            if plan and any(map(finishing.changes_any, chooser.groups)):
                groups = list(self._finished(groups, picked, plan))
            further = dict(zip(names[1:], groups[1:], strict=False))
            yield Batch(groups[0], picked.indices, picked.bad, further)

    def _planned(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> tuple[Feed, Wanted, int]:
        """Return a rank's feed, the images that it wants, and how many of them a batch has."""
        mine = share(plan.batch_size, rank, world_size)
        feed = self._feed(lambda step, at: plan.stand_ins(step, mine.start + at), plan)
        return feed, ((step, plan.batch(step)[mine]) for step in steps), mine.stop - mine.start

    def _feed(
        self, stand_ins: Callable[[int, int], Iterable[int]] | None = None, plan: Plan | None = None
    ) -> Feed:
        """Tiles gain from blocks by their file staying open, and are not read together."""
        reads_blocks = plan and not (self.source.layout and self.source.layout.tiling)
        return Feed(
            self.source,
            lambda sample: backends.load(self.backend).decodes(sample, self.device),
            stand_ins=stand_ins,
            block_size=plan.block_size if plan and reads_blocks else 1,
            plan=plan,
            piece_size=self.piece_size,
            pixels=self.config.pixels,
        )

    def _shape(self, chooser: Chooser, images: int) -> OrderShape:
        most = min(images, self.piece_size or images)
        shape = chooser.shape(most, self.source.encoded, self.device, self.threads)
        return replace(shape, first_edition=self.first_edition)

    def _finished(
        self, groups: list[torch.Tensor], picked: Picked, plan: Plan
    ) -> Iterator[torch.Tensor]:
        configs = self.config.by_group().values()
        ends = np.cumsum([config.per_image for config in configs])
        drawn = plan.last_uniforms(picked.key, picked.planned, ends[-1], finishing.DRAWS_PER_VIEW)
        for rows, config, own in zip(groups, configs, np.split(drawn, ends[:-1], 1), strict=True):
            yield finishing.finished(rows, config, own.reshape(len(rows), -1), self.transform)


def _as_they_are(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[torch.Tensor]:
    return (order.views for order in orders)


def _groups_in(output: torch.Tensor, shape: OrderShape) -> Iterator[torch.Tensor]:
    """Yield each group's views, normalised and laid out as `Batch.views`."""
    pixels = output.flatten(1, -2).split([count * size**2 for count, size in shape.groups], dim=1)
    for own, (_, size) in zip(pixels, shape.groups, strict=True):
        views = own.unflatten(1, (-1, size, size))
        views = delivery.normalized(views, shape) if views.dtype == torch.uint8 else views
        yield views.flatten(0, 1).contiguous().permute(0, 3, 1, 2)


def _without_bad(batch: Batch) -> Batch:
    if not batch.bad:
        return batch
    good = batch.indices != LEFT_OUT
    rows = torch.from_numpy(good.repeat(len(batch.views) // len(good)))
    return Batch(batch.views[rows], batch.indices[good], batch.bad)
