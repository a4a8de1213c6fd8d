"""Choosing the views of each batch, for every `views.kind`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipelines.config import ViewsConfig
from pipelines.decoding import conversion
from pipelines.plan import Plan
from pipelines.reading.feed import Picked
from pipelines.rendering import foveation, views
from pipelines.rendering.interface import Order, OrderShape


class Chooser:
    """With a plan, it chooses training's random views. With none, the fixed ones for scoring."""

    def __init__(self, config: ViewsConfig, plan: Plan | None) -> None:
        self.config, self.plan = config, plan
        self.per_image = config.per_image if plan else config.per_scored_image
        if config.kind == "supervised":
            config = replace(config, color_probability=0, gray_probability=0, blur_probability=0)
        self.groups = list(map(_for_its_channels, config.by_group().values())) if plan else []

    def shape(self, images: int, encoded: bool, device: torch.device, threads: int) -> OrderShape:
        config, groups = self.config, self.groups
        mean, std = views.statistics(config)
        return OrderShape(
            images=images,
            views=self.per_image,
            size=config.size,
            encoded=encoded,
            device=device,
            threads=threads,
            recolored=any(group.color_probability or group.gray_probability for group in groups),
            blurred=any(np.any(group.blur_probability) for group in groups),
            solarized=any(np.any(group.solarize_probability) for group in groups),
            further=tuple((group.per_image, group.size) for group in groups[1:]),
            levels=foveation.pyramid_sides(config) if config.kind == "foveated" else (),
            mean=mean,
            std=std,
            pixels=config.pixels,
        )

    def order(self, picked: Picked) -> Order[Any]:
        if self.config.kind == "none":
            return Order(picked.samples, self._rows(picked))
        if self.config.kind == "foveated":
            return Order(picked.samples, self.gaze(picked).matrices(self.config))
        return Order(picked.samples, self._crops(picked))

    def gaze(self, picked: Picked) -> foveation.Gaze:
        if self.plan is None:
            return foveation.fixed_gaze(self.config, len(picked.indices))
        count, draws = self.config.fixations, foveation.DRAWS_PER_VIEW
        uniforms = self.plan.uniforms(picked.key, picked.planned, count, draws)
        return foveation.random_gaze(self.config, uniforms)

    def _crops(self, picked: Picked) -> views.Views:
        sizes = np.array([(sample.height, sample.width) for sample in picked.samples])
        if self.plan is None:
            return views.center_views(self.config, sizes)
        ends = np.cumsum([group.per_image for group in self.groups])
        uniforms = self.plan.uniforms(picked.key, picked.planned, ends[-1], views.DRAWS_PER_VIEW)
        parts = zip(self.groups, np.split(uniforms, ends[:-1], axis=1), strict=True)
        return views.Views.joined([views.random_views(group, sizes, own) for group, own in parts])

    def _rows(self, picked: Picked) -> torch.Tensor:
        """Rows leave nothing to choose or to render, so their order holds the finished views."""
        pixels = self.config.pixels
        rows = (conversion.scaled(sample.data, pixels) for sample in picked.samples)
        rows = (conversion.normalized(row, pixels) for row in rows)
        return torch.from_numpy(np.stack([row for row in rows for _ in range(self.per_image)]))


def _for_its_channels(config: ViewsConfig) -> ViewsConfig:
    """Leave out saturation, hue and greying unless there are three channels."""
    if config.pixels.count == 3:
        return config
    return replace(config, color_jitter=(*config.color_jitter[:2], 0, 0), gray_probability=0)
