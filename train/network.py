"""The model on its device, in the recipe's precision."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import nn

from hpc.errors import InputError
from train import methods
from train.distributed.device import Bound, choose_kernels, choose_precision, sent_to
from train.distributed.parallel import Parallel
from train.distributed.stowing import Stowing
from train.encoders.layers import at_any_size
from train.encoders.maps import encode_with_map
from train.methods import Method
from train.settings.recipe import TrainingRecipe

_T = TypeVar("_T")


class Network:
    def __init__(
        self, recipe: TrainingRecipe, bound: Bound, classes: Sequence[str] = (),
        start: Callable[[Method], None] = lambda model: None, parallel: Parallel | None = None,
    ) -> None:  # fmt: skip
        """`start` may give the new model its first weights, before it goes to the device."""
        self.bound, self.device = bound, bound.device
        self.precision = choose_precision(recipe.train.precision, bound)
        self.dtype = torch.promote_types(self.precision, torch.float32)
        self.parallel = parallel or Parallel()
        choose_kernels(self.device, deterministic=recipe.train.deterministic)
        torch.manual_seed(recipe.run.seed)
        layout = torch.preserve_format if recipe.views.kind == "none" else torch.channels_last
        self.model: Method = self.parallel.placed(
            lambda: methods.build(recipe, classes).to(self.dtype), start, self.device, layout
        )

    @classmethod
    def restored(cls, recipe: TrainingRecipe, bound: Bound, checkpoint: dict[str, Any]) -> Self:
        """Return a run's model with only the parts that are scored."""
        classes, weights = checkpoint.get("classes", ()), checkpoint["model"]
        return cls(recipe, bound, classes, parallel=ScoredParts(weights))

    def run(self, module: Callable[[torch.Tensor], _T], views: torch.Tensor) -> _T:
        with self.autocast():
            return self.parallel.call(module, views.to(self.device, self.dtype))

    def autocast(self) -> torch.autocast:
        """Its cache would hold a copy of each weight, even of those that this rank has freed."""
        mixed, caches = self.precision != self.dtype, not self.parallel.is_sharded
        return torch.autocast(self.device.type, self.precision if mixed else None, mixed, caches)

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return sent_to(self.device, tensor)

    def features(self, views: torch.Tensor, images: int) -> torch.Tensor:
        """Return a row on the CPU for each image: the features of its views, joined."""
        with self.frozen():
            rows: torch.Tensor = self.run(partial(at_any_size, self.model.scored_encoder), views)
        return rows.reshape(images, -1).to("cpu", self.dtype)

    def feature_maps(self, views: torch.Tensor, images: int) -> torch.Tensor:
        """Return (images, rows, columns, width), on the device."""
        with self.frozen():
            found = self.run(partial(encode_with_map, self.model.scored_encoder), views).map
        if found is None:
            raise InputError("masks need a feature map, and no layer of model.backbone gives one.")
        return found.to(self.dtype)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()


class ScoredParts(Parallel):
    """Holds the encoder that is scored, and a classifier's head, with a checkpoint's weights. The
    method's other weights never take any memory."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        self._weights = weights

    def placed(
        self, build: Callable[[], Any], start: object = None, device: torch.device | str = "cpu",
        layout: torch.memory_format = torch.preserve_format,
    ) -> Any:  # fmt: skip
        with (stowing := Stowing()).of_new_parameters():
            model: Method = build()
        parts = [model.scored_encoder, *([model.get_submodule("head")] if model.classifies else [])]
        wanted = {each for part in parts for each in part.parameters()}
        left_out = set()
        for name, each in list(model.named_parameters(remove_duplicate=False)):
            if each not in wanted:
                left_out.add(name)
                owner, _, own_name = name.rpartition(".")
                blank = nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad)
                model.get_submodule(owner).register_parameter(own_name, blank)
        stowing.end()
        weights = self._weights.items()
        blanks = {
            name: torch.empty(x.shape, device="meta") for name, x in weights if name in left_out
        }
        model.load_weights(self._weights | blanks)
        for part in parts:
            part.to(device).to(memory_format=layout)
        return model
