"""A method's forward pass over some of this rank's images, with their own random numbers."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpc.errors import InputError
from pipelines.plan import image_keys
from train.distributed.world import World
from train.encoders import dropout
from train.encoders.drop_path import skip_dropped_rows
from train.learning.compiling import Compiler
from train.learning.recomputing import recompute_blocks
from train.methods import Batch, Outputs
from train.network import Network
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """Each tensor has a row for each image, and is on the model's device."""

    groups: dict[str, Tensor]
    keys: Tensor


class Forward:
    def __init__(
        self, recipe: TrainingRecipe, network: Network, world: World, steps_per_epoch: int,
        wrap: Callable[[nn.Module], Callable[..., Any]],
    ) -> None:  # fmt: skip
        """`wrap` is `Parallel.wrap`."""
        self._recipe, self._network, self._world = recipe, network, world
        self._steps_per_epoch = steps_per_epoch
        self._dice = dropout.Dice()
        # Each of these may wrap the blocks' `forward`, and the compiler's must be the innermost.
        self.compiler = Compiler(recipe.train, world)
        module = self.compiler.compiled(network.model)
        if recipe.train.edition > 1:
            skip_dropped_rows(network.model, self._dice)
        dropout.draw_per_image(network.model, self._dice)
        if recipe.train.recompute is True:
            recompute_blocks(network.model, self._dice)
        self._wrapped = wrap(module)

    def __call__(self, step: int, inputs: Inputs, places: range, chunk: int = 0) -> Outputs:
        """`places` has the images' positions in the global batch."""
        (groups, keys), dtype = inputs, self._network.dtype
        after = self._recipe.train.batch_size  # No image has this place, so its key is the step's.
        (step_key,) = image_keys(self._recipe.run.seed, step, slice(after, after + 1))
        self._dice.start(keys.contiguous(), places, int(step_key))
        self._seeded_generator(step, chunk)
        are_rows = self._recipe.views.kind == "none"
        groups = {name: _dense(views, are_rows).to(dtype) for name, views in groups.items()}
        epoch = keys.new_full((), step / self._steps_per_epoch, dtype=dtype)
        with self._network.autocast(), self._dice.functions:
            outputs = self._wrapped(Batch(groups, self._dice.uniforms, epoch, places))
        _check_outputs(outputs, len(keys), self._recipe.train.objective)
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in outputs.items()}

    def rehearse(self, first_step: Callable[[], object]) -> None:
        """Run the passes of step 0. That compiles the model, and shows what it draws from torch."""

        def draws_from_torch() -> bool:
            generator = self._seeded_generator(0, self._recipe.train.chunks - 1)
            untouched = generator.get_state()
            first_step()
            return not torch.equal(generator.get_state(), untouched)

        if draws_from_torch():
            self._dice.functions = dropout.PerImageFunctions(self._dice)
            if draws_from_torch() and self._world.size > 1:
                log.warning(
                    "the model draws random numbers that belong to no image, as attention dropout "
                    "does. They are as good on any number of ranks, but not the same ones."
                )
        self.compiler.check()

    def state_dict(self) -> dict[str, Any]:
        dice = self._dice
        return {"dropout_per_image": dice.for_dropout, "functions_per_image": dice.for_functions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A run that began with its numbers drawn for each rank goes on that way.
        self._dice.for_dropout = state.get("dropout_per_image", False)
        self._dice.for_functions = state.get("functions_per_image", False)

    def _seeded_generator(self, step: int, chunk: int) -> torch.Generator:
        """What a model draws from torch must repeat in a chunk's second pass, and on resuming."""
        device = self._world.device
        on_gpu = device.type == "cuda"
        random = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        return random.manual_seed(hash((self._recipe.run.seed, step, chunk, self._world.rank)))


def _dense(views: Tensor, are_rows: bool) -> Tensor:
    """A chunk is every few rows of a batch. Its copy keeps the channels last in memory."""
    if are_rows:
        return views.contiguous()
    return views.permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3)


def _check_outputs(outputs: Any, images: int, method: str) -> None:
    if not isinstance(outputs, dict) or getattr(outputs.get("features"), "ndim", 0) != 3:
        raise InputError(
            f'the forward of {method} must return a dict with "features", the encoder\'s output, '
            "shaped (images, views, width)."
        )
    if getattr(outputs.get("projections"), "ndim", 3) != 3:
        raise InputError(
            f'"projections" from the forward of {method} must be shaped like "features".'
        )
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or output.shape[:1] != (images,):
            raise InputError(f'"{name}" from the forward of {method} needs a row for each image.')
