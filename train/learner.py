"""What learns: the model, its optimiser and its precision. Its state is all a checkpoint needs."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hpc.errors import InputError
from train import batchnorm, memory, optim
from train.collectives import my_share
from train.config import TrainingRecipe
from train.device import choose_precision, set_determinism
from train.models import Model
from train.simclr import nt_xent
from train.world import World

log = logging.getLogger(__name__)


class Network:
    """The model on its device, in the recipe's precision."""

    def __init__(self, recipe: TrainingRecipe, world: World) -> None:
        self.device = world.device
        self.precision = choose_precision(recipe.train.precision, world.bound)
        self.dtype = torch.promote_types(self.precision, torch.float32)
        set_determinism(recipe.train.deterministic)
        torch.manual_seed(recipe.run.seed)
        self.model = Model(recipe.model)
        self.model.to(self.device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run(self, module: torch.nn.Module, views: torch.Tensor) -> torch.Tensor:
        mixed = self.precision != self.dtype
        with torch.autocast(self.device.type, self.precision if mixed else None, enabled=mixed):
            output: torch.Tensor = module(views.to(self.device, self.dtype))
        return output

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        try:
            self.model.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                "the checkpoint's weights don't fit the recipe's model section."
            ) from None


class Learner:
    def __init__(self, recipe: TrainingRecipe, world: World) -> None:
        self.step = 0
        self.network = Network(recipe, world)
        self._recipe = recipe
        self._world = world
        model = self.network.model
        batchnorm.make_global(model, world.device)
        # Global batch norm keeps the buffers equal. torch 2.13 renamed the option.
        options = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
        no_sync: dict[str, Any] = {sync: False}
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **no_sync)
        self._optimizer = optim.make_optimizer(recipe.optim, model)
        self._scaler = torch.amp.GradScaler(
            world.device.type, enabled=self.network.precision == torch.float16
        )
        self._rehearse()

    def backward(self, views: torch.Tensor) -> torch.Tensor:
        """Set the gradients to the global batch's, and return this rank's part of the loss."""
        self._optimizer.zero_grad()
        config, world = self._recipe.train, self._world
        with memory.explained(self._recipe, self.network.precision, world.size, world.bound.memory):
            projections = self.network.run(self._ddp, views)  # both views in one pass
            loss = nt_xent(projections, config.batch_size, config.temperature)
            # DDP takes the mean of the ranks' gradients, and the parts of the loss need their sum.
            self._scaler.scale(loss * world.size).backward()
        return loss.detach()

    def update(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "model": self.network.model.state_dict(),
            "optimizer_name": self._recipe.optim.name,
            "optimizer": self._optimizer.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates and decay come from the recipe, so that --force can change them."""
        self.step = state["step"]
        self.network.load_weights(state["model"])
        if state["optimizer_name"] == self._recipe.optim.name:
            own = self._optimizer.state_dict()
            self._optimizer.load_state_dict(own | {"state": state["optimizer"]})
        else:
            log.warning(f"the checkpoint is of {state['optimizer_name']}: momentum starts afresh.")
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _rehearse(self) -> None:
        """Make one pass and undo it.

        DDP regroups the gradients after its first pass, which changes the order of their sums.
        Without this a resumed run would differ from an unbroken one in the last bit.
        """
        before = copy.deepcopy(self.network.model.state_dict())
        mine, size = my_share(self._recipe.train.batch_size), self._recipe.views.size
        shape = (2 * (mine.stop - mine.start), size, size, 3)
        self.backward(torch.randn(shape, device=self._world.device).permute(0, 3, 1, 2))
        self.network.model.load_state_dict(before)
