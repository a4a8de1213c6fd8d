"""The loader: one rank's share of each planned batch, read and rendered."""

import importlib
import importlib.util
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines import sources, views
from pipelines.config import ViewsConfig
from pipelines.plan import Plan, share
from pipelines.sources import Sample, Source
from pipelines.views import Order, OrderShape

Indices = NDArray[np.int64]


def choose_backend(wanted: str) -> str:
    if wanted == "torchvision" or (wanted == "auto" and sys.platform != "linux"):
        return "torchvision"
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        raise InputError(
            f"DALI is not installed for {sys.executable}.\n"
            "Install nvidia-dali-cuda120, or use the slower data.backend=torchvision."
        )
    return "dali"


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Batches are float32, shaped (images * views, 3, size, size) and channels-last in memory.

    An image's views are neighbours: in training, rows 2i and 2i + 1 are a positive pair.
    """

    source: Source
    config: ViewsConfig
    backend: str
    device: torch.device
    threads: int

    def training(
        self, plan: Plan, steps: Iterable[int], rank: int, world_size: int
    ) -> Iterator[torch.Tensor]:
        """Yield a global rank's share of each step's batch, in two views."""
        mine = share(plan.batch_size, rank, world_size)

        def order(step: int) -> tuple[Indices, Order]:
            indices = plan.batch(step)[mine]
            samples, sizes = self._read(indices)
            uniforms = plan.uniforms(step, indices, views=2, draws=views.DRAWS_PER_VIEW)
            return indices, Order(samples, views.simclr_views(self.config, sizes, uniforms))

        return self._render(order, steps, images=mine.stop - mine.start, views=2)

    def centered(self, indices: Indices, batch_size: int) -> Iterator[torch.Tensor]:
        """Yield a centre crop of each of these images, in order."""

        def order(start: int) -> tuple[Indices, Order]:
            chosen = indices[start : start + batch_size]
            samples, sizes = self._read(chosen)
            return chosen, Order(samples, views.center_views(self.config, sizes))

        return self._render(order, range(0, len(indices), batch_size), images=batch_size, views=1)

    def _read(self, indices: Indices) -> tuple[list[Sample], Indices]:
        samples = [self.source.read(index) for index in indices.tolist()]
        return samples, np.array([(sample.height, sample.width) for sample in samples])

    def _render(
        self,
        make_order: Callable[[int], tuple[Indices, Order]],
        keys: Iterable[int],
        *,
        images: int,
        views: int,
    ) -> Iterator[torch.Tensor]:
        in_flight: deque[Indices] = deque()

        def orders() -> Iterator[Order]:
            for indices, order in map(make_order, keys):
                in_flight.append(indices)
                yield order

        backend = importlib.import_module(f"pipelines.{self.backend}_backend")
        shape = OrderShape(
            images=images, views=views, size=self.config.size, encoded=self.source.encoded
        )
        try:
            for batch in backend.render(orders(), shape, self.device, self.threads):
                in_flight.popleft()
                yield batch.flatten(0, 1).permute(0, 3, 1, 2)
        except (RuntimeError, *sources.DECODING_ERRORS):
            if self.source.encoded:
                self._name_the_bad_file(in_flight)
            raise

    def _name_the_bad_file(self, batches: Iterable[Indices]) -> None:
        """A decoder's error does not say which file it was, so try each."""
        for indices in batches:
            for index in indices.tolist():
                try:
                    sources.decode(self.source.read(index).data.tobytes())
                except sources.DECODING_ERRORS as error:
                    raise sources.unreadable(self.source.name(index), error) from None
