"""The loader: one rank's share of each planned batch, read and rendered."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import numpy as np
import torch

from hpc.errors import InputError
from pipelines import foveation, views
from pipelines.config import ViewsConfig
from pipelines.feed import LEFT_OUT, Feed, Picked
from pipelines.foveation import Scene
from pipelines.images import Sample
from pipelines.plan import Plan, share
from pipelines.reader import Indices
from pipelines.sources import Source
from pipelines.views import Order, OrderShape, Views

Wanted = Iterable[tuple[int, Indices]]


def choose_backend(wanted: str) -> str:
    if wanted == "torchvision" or (wanted == "auto" and sys.platform != "linux"):
        return "torchvision"
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        raise InputError(
            f"DALI is not installed for {sys.executable}.\n"
            "Install nvidia-dali-cuda120, or use the slower data.backend=torchvision."
        )
    return "dali"


@dataclass(frozen=True)
class Batch:
    views: torch.Tensor
    """float32, shaped (images * views, channels, size, size) and channels-last in memory.

    An image's views are neighbours: with two, rows 2i and 2i + 1 are a positive pair.
    """

    indices: Indices
    """The images, after bad ones were replaced or left out."""

    bad: dict[str, str]
    """What is wrong with each of those, by name."""


@dataclass(frozen=True, kw_only=True)
class Loader:
    source: Source
    config: ViewsConfig
    backend: str
    device: torch.device
    threads: int

    def training(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Batch]:
        """Yield a global rank's share of each step's batch."""
        count = self.config.per_image
        if self.config.kind == "foveated":
            scenes = self.scenes(plan, steps, rank, world_size)
            return (Batch(each.look(*each.planned), each.indices, each.bad) for each in scenes)

        config = self.config
        if config.kind == "supervised":
            config = replace(config, color_probability=0, gray_probability=0, blur_probability=0)

        def choose(picked: Picked, sizes: Indices) -> Views:
            uniforms = plan.uniforms(picked.key, picked.planned, count, views.DRAWS_PER_VIEW)
            return views.random_views(config, sizes, uniforms)

        feed, wanted, shape = self._planned(plan, steps, rank, world_size)
        recolored = config.color_probability > 0 or config.gray_probability > 0
        shape = replace(
            shape, views=count, recolored=recolored, blurred=config.blur_probability > 0
        )
        return self._crops(feed, wanted, shape, choose)

    def scenes(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[Scene]:
        """Yield the same images decoded, for the caller to choose where to look."""
        for picked, look in self._pyramids(*self._planned(plan, steps, rank, world_size)):
            count, draws = self.config.fixations, foveation.DRAWS_PER_VIEW
            uniforms = plan.uniforms(picked.key, picked.planned, count, draws)
            yield foveation.random_scene(self.config, picked, look, uniforms)

    def centered(self, indices: Indices, batch_size: int) -> Iterator[Batch]:
        """Yield these images in order, seen without any chance, and with the bad ones left out."""
        wanted = [(at, indices[at : at + batch_size]) for at in range(0, len(indices), batch_size)]
        feed, shape = Feed(self.source, self._decodes), self._shape(batch_size)
        if self.config.kind == "foveated":
            pyramids = self._pyramids(feed, wanted, shape)
            scenes = (foveation.fixed_scene(self.config, *each) for each in pyramids)
            batches = (Batch(each.look(*each.planned), each.indices, each.bad) for each in scenes)
            return map(_without_bad, batches)
        crops = self._crops(
            feed, wanted, shape, lambda _, sizes: views.center_views(self.config, sizes)
        )
        return map(_without_bad, crops)

    def _planned(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> tuple[Feed, Wanted, OrderShape]:
        mine = share(plan.batch_size, rank, world_size)
        feed = Feed(
            self.source,
            self._decodes,
            stand_ins=lambda step, place: plan.stand_ins(step, mine.start + place),
            block_size=plan.block_size,
        )
        wanted = ((step, plan.batch(step)[mine]) for step in steps)
        return feed, wanted, self._shape(mine.stop - mine.start)

    def _shape(self, images: int) -> OrderShape:
        return OrderShape(
            images=images, views=1, size=self.config.size, encoded=self.source.encoded
        )

    def _crops(
        self,
        feed: Feed,
        wanted: Wanted,
        shape: OrderShape,
        choose: Callable[[Picked, Indices], Views],
    ) -> Iterator[Batch]:
        def order(picked: Picked) -> Order:
            sizes = np.array([(sample.height, sample.width) for sample in picked.samples])
            return Order(picked.samples, choose(picked, sizes))

        render = partial(
            self._module("backend").render, shape=shape, device=self.device, threads=self.threads
        )
        for picked, output in feed.run(wanted, order, render):
            yield Batch(output.flatten(0, 1).permute(0, 3, 1, 2), picked.indices, picked.bad)

    def _pyramids(
        self, feed: Feed, wanted: Wanted, shape: OrderShape
    ) -> Iterator[tuple[Picked, foveation.Warp]]:
        render = partial(
            self._module("foveation").pyramids,
            shape=shape,
            sides=foveation.pyramid_sides(self.config),
            device=self.device,
            threads=self.threads,
        )
        return feed.run(wanted, lambda picked: picked.samples, render)

    def _decodes(self, sample: Sample) -> bool:
        return bool(self._module("backend").decodes(sample, self.device))

    def _module(self, part: str) -> ModuleType:
        return importlib.import_module(f"pipelines.{self.backend}_{part}")


def _without_bad(batch: Batch) -> Batch:
    if not batch.bad:
        return batch
    good = batch.indices != LEFT_OUT
    rows = torch.from_numpy(good.repeat(len(batch.views) // len(good)))
    return Batch(batch.views[rows], batch.indices[good], batch.bad)
