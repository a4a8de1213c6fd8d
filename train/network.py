"""The model on its device, in the recipe's precision."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch

from train import methods
from train.distributed.device import Bound, choose_kernels, choose_precision, sent_to
from train.encoders.layers import at_any_size
from train.settings.recipe import TrainingRecipe

_T = TypeVar("_T")


class Network:
    def __init__(self, recipe: TrainingRecipe, bound: Bound, classes: Sequence[str] = ()) -> None:
        self.bound, self.device = bound, bound.device
        self.precision = choose_precision(recipe.train.precision, bound)
        self.dtype = torch.promote_types(self.precision, torch.float32)
        choose_kernels(self.device, deterministic=recipe.train.deterministic)
        torch.manual_seed(recipe.run.seed)
        self.model = methods.build(recipe, classes)
        self.model.to(self.device, self.dtype)
        if recipe.views.kind != "none":
            self.model.to(memory_format=torch.channels_last)

    @classmethod
    def restored(cls, recipe: TrainingRecipe, bound: Bound, checkpoint: dict[str, Any]) -> Self:
        network = cls(recipe, bound, checkpoint.get("classes", ()))
        network.model.load_weights(checkpoint["model"])
        return network

    def run(self, module: Callable[[torch.Tensor], _T], views: torch.Tensor) -> _T:
        with self.autocast():
            return module(views.to(self.device, self.dtype))

    def autocast(self) -> torch.autocast:
        mixed = self.precision != self.dtype
        return torch.autocast(self.device.type, self.precision if mixed else None, enabled=mixed)

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return sent_to(self.device, tensor)

    def features(self, views: torch.Tensor, images: int) -> torch.Tensor:
        """Return a row on the CPU for each image: the features of its views, joined."""
        with self.frozen():
            rows: torch.Tensor = self.run(partial(at_any_size, self.model.scored_encoder), views)
        return rows.reshape(images, -1).to("cpu", self.dtype)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()
