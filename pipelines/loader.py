"""The loader reads and renders one rank's share of each batch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from hpc.errors import InputError
from pipelines.config import ViewsConfig
from pipelines.decoding import conversion
from pipelines.decoding.images import Sample
from pipelines.pixels import PHOTOS, Pixels
from pipelines.plan import Plan, share
from pipelines.reading.feed import LEFT_OUT, Feed, Picked
from pipelines.reading.reader import Indices
from pipelines.reading.sources import Source
from pipelines.rendering import delivery, finishing, foveation, pieces, views
from pipelines.rendering.foveation import Gaze, Scene
from pipelines.rendering.views import Order, OrderShape, Views

Wanted = Iterable[tuple[int, Indices]]
Rendered = Iterator[tuple[Picked, torch.Tensor]]
"""Views as (images, *OrderShape.row): normalised float32, or uint8 on the host."""

BACKENDS = {
    "dali": ("nvidia.dali", "nvidia-dali-cuda120"),
    "opencv": ("cv2", "opencv-python-headless"),
    "torchvision": ("torchvision", "torchvision"),
}
"""The module that each backend needs, and the package that has it."""


def fastest_backends(device: torch.device | None, pixels: Pixels = PHOTOS) -> list[str]:
    """Return the backends for a device, the fastest first. On a CPU, opencv wins at every size.

    DALI has no operators for AMD's GPUs, which torch also calls "cuda". Its graphs are for photos.
    """
    on_gpu = device is not None and device.type == "cuda" and not torch.version.hip
    names = ["dali", "opencv", "torchvision"] if on_gpu else ["opencv", "dali", "torchvision"]
    has_dali = sys.platform == "linux" and pixels.are_photos
    return [name for name in names if name != "dali" or has_dali]


def is_installed(backend: str) -> bool:
    try:
        return importlib.util.find_spec(BACKENDS[backend][0]) is not None
    except ModuleNotFoundError:  # The package above it is missing too.
        return False


def choose_backend(wanted: str, device: torch.device | None = None, pixels: Pixels = PHOTOS) -> str:
    """`device` is where the views are to be rendered. None is the CPU."""
    if wanted == "auto":
        return next(filter(is_installed, fastest_backends(device, pixels)))
    if wanted == "dali" and not pixels.are_photos:
        raise InputError(
            f"data.backend is dali, which renders only 8-bit photos, and not {pixels}.\n"
            "Leave it at auto."
        )
    if not is_installed(wanted):
        raise InputError(
            f"the backend {wanted} is not installed for {sys.executable}.\n"
            f"Install {BACKENDS[wanted][1]}, or pass data.backend={choose_backend('auto', device)}."
        )
    return wanted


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

    def training(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Batch]:
        """Yield a global rank's share of each step's batch."""
        config = self.config
        feed, wanted, shape = self._planned(plan, steps, rank, world_size)
        shape = replace(shape, views=config.per_image)
        if config.kind == "none":
            return self._delivered(self._rows(feed, wanted, shape), shape, plan)
        if config.kind == "foveated":
            gaze = partial(self._planned_gaze, plan)
            return self._delivered(self._fixations(feed, wanted, shape, gaze), shape, plan)
        if config.kind == "supervised":
            config = replace(config, color_probability=0, gray_probability=0, blur_probability=0)
        groups = [views.for_its_channels(group) for group in config.by_group().values()]
        ends = np.cumsum([group.per_image for group in groups])

        def choose(picked: Picked, sizes: Indices) -> Views:
            uniforms = plan.uniforms(picked.key, picked.planned, ends[-1], views.DRAWS_PER_VIEW)
            parts = zip(groups, np.split(uniforms, ends[:-1], axis=1), strict=True)
            return Views.joined([views.random_views(group, sizes, own) for group, own in parts])

        shape = replace(
            shape,
            further=tuple((group.per_image, group.size) for group in groups[1:]),
            recolored=any(group.color_probability or group.gray_probability for group in groups),
            blurred=any(np.any(group.blur_probability) for group in groups),
            solarized=any(np.any(group.solarize_probability) for group in groups),
        )
        return self._delivered(self._crops(feed, wanted, shape, choose), shape, plan)

    def scenes(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Scene]:
        """Yield the same images decoded, for the caller to choose where to look."""
        for picked, warp in self._pyramids(*self._planned(plan, steps, rank, world_size)):
            yield self._planned_gaze(plan, picked).scene(self.config, picked, warp)

    def centered(self, indices: Indices, batch_size: int) -> Iterator[Batch]:
        """Yield these images in order with no random augmentation, and leave the bad ones out."""
        config = self.config
        wanted = [(at, indices[at : at + batch_size]) for at in range(0, len(indices), batch_size)]
        feed = Feed(self.source, self._decodes, piece_size=self.piece_size, pixels=config.pixels)
        shape = replace(self._shape(batch_size), views=config.per_scored_image)
        if config.kind == "none":
            rendered = self._rows(feed, wanted, shape)
        elif config.kind == "foveated":
            rendered = self._fixations(feed, wanted, shape, self._fixed_gaze)
        else:
            rendered = self._crops(
                feed, wanted, shape, lambda _, sizes: views.center_views(config, sizes)
            )
        return map(_without_bad, self._delivered(rendered, shape))

    def _planned(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> tuple[Feed, Wanted, OrderShape]:
        mine = share(plan.batch_size, rank, world_size)
        feed = Feed(
            self.source,
            self._decodes,
            stand_ins=lambda step, place: plan.stand_ins(step, mine.start + place),
            block_size=plan.block_size,
            piece_size=self.piece_size,
            pixels=self.config.pixels,
        )
        wanted = ((step, plan.batch(step)[mine]) for step in steps)
        return feed, wanted, self._shape(mine.stop - mine.start)

    def _planned_gaze(self, plan: Plan, picked: Picked) -> Gaze:
        count, draws = self.config.fixations, foveation.DRAWS_PER_VIEW
        uniforms = plan.uniforms(picked.key, picked.planned, count, draws)
        return foveation.random_gaze(self.config, uniforms)

    def _fixed_gaze(self, picked: Picked) -> Gaze:
        return foveation.fixed_gaze(self.config, len(picked.indices))

    @cached_property
    def piece_size(self) -> int | None:
        """How many images go through at a time, if they are too large for a whole batch to."""
        return pieces.images_in_a_piece(self.source, self.config.pixels)

    def _shape(self, images: int) -> OrderShape:
        most = min(images, self.piece_size or images)
        size, encoded = self.config.size, self.source.encoded
        mean, std = views.statistics(self.config)
        return OrderShape(
            images=most,
            views=1,
            size=size,
            encoded=encoded,
            mean=mean,
            std=std,
            pixels=self.config.pixels,
        )

    def _rows(self, feed: Feed, wanted: Wanted, shape: OrderShape) -> Rendered:
        def stacked(picked: Picked) -> torch.Tensor:
            rows = (conversion.scaled(sample.data, shape.pixels) for sample in picked.samples)
            rows = (conversion.normalized(row, shape.pixels) for row in rows)
            return torch.from_numpy(np.stack([row for row in rows for _ in range(shape.views)]))

        return pieces.joined(feed.run(wanted, stacked, iter), pieces.join_views)

    def _crops(
        self,
        feed: Feed,
        wanted: Wanted,
        shape: OrderShape,
        choose: Callable[[Picked, Indices], Views],
    ) -> Rendered:
        def order(picked: Picked) -> Order:
            sizes = np.array([(sample.height, sample.width) for sample in picked.samples])
            return Order(picked.samples, choose(picked, sizes))

        render = self._renderer(self._module("crops").render, shape)
        return pieces.joined(feed.run(wanted, order, render), pieces.join_views)

    def _fixations(
        self, feed: Feed, wanted: Wanted, shape: OrderShape, gaze_at: Callable[[Picked], Gaze]
    ) -> Rendered:
        """A backend that can do both stages at once is given the fixations with the files."""

        def order(picked: Picked) -> tuple[list[Sample], np.ndarray]:
            return picked.samples, np.moveaxis(gaze_at(picked).matrices(self.config), 2, 0)

        if both_stages := getattr(self._module("foveated"), "fixations", None):
            render = self._renderer(both_stages, shape, sides=foveation.pyramid_sides(self.config))
            yield from pieces.joined(feed.run(wanted, order, render), pieces.join_views)
            return
        for picked, warp in self._pyramids(feed, wanted, shape):
            scene = gaze_at(picked).scene(self.config, picked, warp)
            looked = scene.look(*scene.planned)
            yield picked, looked.permute(0, 2, 3, 1).unflatten(0, (-1, shape.views))

    def _pyramids(
        self, feed: Feed, wanted: Wanted, shape: OrderShape
    ) -> Iterator[tuple[Picked, foveation.Warp]]:
        sides = foveation.pyramid_sides(self.config)
        render = self._renderer(self._module("foveated").pyramids, shape, sides=sides)
        return pieces.joined(feed.run(wanted, lambda each: each.samples, render), pieces.join_warps)

    def _delivered(
        self, rendered: Rendered, shape: OrderShape, plan: Plan | None = None
    ) -> Iterator[Batch]:
        """Training views come with their plan, for the changes that are still to be drawn."""
        destination, are_rows = self.destination or self.device, self.config.kind == "none"
        on_host = self.backend == "opencv" or self.device.type == "cpu" or are_rows
        if destination.type == "cuda" and on_host:
            rendered = delivery.uploaded(rendered, destination)
        by_group = self.config.by_group()
        is_finished = not any(map(finishing.changes_any, by_group.values()))
        for picked, output in rendered:
            output = delivery.normalized(output, shape) if output.dtype == torch.uint8 else output
            groups = [output] if are_rows else list(_groups_in(output, shape))
            main, *further = (
                self._finished(groups, picked, plan) if plan and not is_finished else groups
            )
            named = dict(zip(list(by_group)[1:], further, strict=False))
            yield Batch(main, picked.indices, picked.bad, named)

    def _finished(
        self, groups: list[torch.Tensor], picked: Picked, plan: Plan
    ) -> Iterator[torch.Tensor]:
        configs = self.config.by_group().values()
        ends = np.cumsum([config.per_image for config in configs])
        drawn = plan.last_uniforms(picked.key, picked.planned, ends[-1], finishing.DRAWS_PER_VIEW)
        for rows, config, own in zip(groups, configs, np.split(drawn, ends[:-1], 1), strict=True):
            yield finishing.finished(rows, config, own.reshape(len(rows), -1), self.transform)

    def _renderer(
        self, render: Callable[..., Iterator[Any]], shape: OrderShape, **more: Any
    ) -> Callable[[Iterator[Any]], Iterator[Any]]:
        return partial(render, shape=shape, device=self.device, threads=self.threads, **more)

    def _decodes(self, sample: Sample) -> bool:
        return bool(self._module("crops").decodes(sample, self.device))

    def _module(self, part: str) -> ModuleType:
        return importlib.import_module(f"pipelines.rendering.{self.backend}.{part}")


def _groups_in(output: torch.Tensor, shape: OrderShape) -> Iterator[torch.Tensor]:
    """Yield each group's views, laid out as `Batch.views`. A single group is not copied."""
    pixels = output.flatten(1, -2).split([count * size**2 for count, size in shape.groups], dim=1)
    for own, (_, size) in zip(pixels, shape.groups, strict=True):
        yield own.reshape(-1, size, size, own.shape[-1]).contiguous().permute(0, 3, 1, 2)


def _without_bad(batch: Batch) -> Batch:
    if not batch.bad:
        return batch
    good = batch.indices != LEFT_OUT
    rows = torch.from_numpy(good.repeat(len(batch.views) // len(good)))
    return Batch(batch.views[rows], batch.indices[good], batch.bad)
