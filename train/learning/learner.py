"""The learner takes one training step. It holds all the state that a checkpoint needs."""

import copy
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from train import objectives
from train.distributed import batchnorm
from train.distributed.collectives import my_share
from train.distributed.world import World
from train.encoders.network import Network
from train.evaluation.online_probe import MOST_CLASSES, OnlineProbe
from train.learning import optim, out_of_memory, profiling
from train.learning.chunks import Chunked
from train.learning.compiling import Compiler
from train.recipe import TrainingRecipe

log = logging.getLogger(__name__)

Metrics = dict[str, torch.Tensor]
"""The values to log, each as this rank's part of a sum. They stay on the device until they are
logged."""


class Learner:
    def __init__(self, recipe: TrainingRecipe, world: World, classes: Sequence[str] = ()) -> None:
        self.step = 0
        self.network = Network(recipe, world.bound, classes)
        self.features = torch.empty(0)
        """The encoder's features for the last batch, shaped (images, views, width)."""

        self._recipe = recipe
        self._world = world
        self._objective = objectives.load(recipe.train)
        model = self.network.model
        batchnorm.share_statistics(model, recipe.train.batch_norm, world)
        self._compiler = Compiler(recipe.train, world)
        self._ddp = _distributed(self._compiler.compiled(model), recipe)
        self._optimizer = optim.make_optimizer(recipe.optim, model)
        self._scaler = torch.amp.GradScaler(
            world.device.type, enabled=self.network.precision == torch.float16
        )
        self._probe = _online_probe(recipe, self.network)
        self._rehearse()
        self._compiler.check()

    @property
    def is_compiled(self) -> bool:
        return self._compiler.is_on

    def backward(self, views: torch.Tensor, labels: torch.Tensor) -> Metrics:
        """Set the gradients to the global batch's. `views` and `labels` are this rank's."""
        self._optimizer.zero_grad()
        config, world = self._recipe.train, self._world
        views = self.network.on_device(views).unflatten(0, (len(labels), -1))
        chunked = Chunked(self._forward, views, config.chunks, my_share(config.batch_size).start)
        with out_of_memory.explained(
            self._recipe, self.network.precision, world.size, world.bound.memory
        ):
            outputs, self.features = (
                chunked.outputs(self.network.model) if config.chunks > 1 else self._forward(views)
            )
            metrics = self._objective.loss(outputs, labels, config)
            # DDP takes the mean of the ranks' gradients, and the parts of the loss need their sum.
            self._scaler.scale(metrics["loss"] * world.size).backward()
            if config.chunks > 1:
                assert outputs.grad is not None
                chunked.backward(outputs.grad, self._ddp.no_sync)
        return {name: value.detach() for name, value in metrics.items()}

    def update(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step += 1

    def learn(self, views: torch.Tensor, labels: torch.Tensor, lr: float) -> Metrics:
        """Take one step."""
        labels = self.network.on_device(labels)
        with profiling.span("gradients"):
            metrics = self.backward(views, labels)
        if self._probe:
            metrics |= self._probe.learn(self.features[:, 0], labels, self._recipe.train.batch_size)
        with profiling.span("update"):
            self.update(lr)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "classes": self.network.model.classes,
            "model": self.network.model.state_dict(),
            "optimizer_name": self._recipe.optim.name,
            "optimizer": self._optimizer.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
            "probe": self._probe.state_dict() if self._probe else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint. Hyperparameters come from the recipe, so that --force can change
        them."""
        self.step = state["step"]
        self.network.model.load_weights(state["model"])
        if state["optimizer_name"] == self._recipe.optim.name and self._fits(state["optimizer"]):
            own = self._optimizer.state_dict()
            self._optimizer.load_state_dict(own | {"state": state["optimizer"]})
        else:
            log.warning("the checkpoint is of another optimiser: momentum starts afresh.")
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        if self._probe and state.get("probe") and state["classes"] == self.network.model.classes:
            self._probe.load_state_dict(state["probe"])

    def _fits(self, moments: dict[int, Any]) -> bool:
        """Return whether the saved optimiser state has one entry for each trained parameter."""
        trained = sum(len(group["params"]) for group in self._optimizer.param_groups)
        return len(moments) in (0, trained)

    def _forward(self, views: torch.Tensor, chunk: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """All views go in one pass, which halves batch norm's collectives."""
        # Dropout must repeat, in a chunk's second pass and after a resume.
        device = self._world.device
        on_gpu = device.type == "cuda"
        random = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        random.manual_seed(hash((self._recipe.run.seed, self.step, chunk, self._world.rank)))
        # Flattened with the channels last, so that a copy keeps that layout.
        flat = views.permute(0, 1, 3, 4, 2).flatten(0, 1).contiguous().permute(0, 3, 1, 2)
        outputs, features = self.network.run(self._ddp, flat)
        shape = views.shape[:2]
        return outputs.to(self.network.dtype).unflatten(0, shape), features.unflatten(0, shape)

    def _rehearse(self) -> None:
        """Run one forward and backward pass on noise, and then restore the model.

        DDP regroups the gradients after its first pass, which changes the order of their sums.
        Without this a resumed run would differ from an unbroken one in the last bit. It is also
        the pass that compiles the model, for every shape that a step has.
        """
        before = copy.deepcopy(self.network.model.state_dict())
        views, device = self._recipe.views, self._world.device
        mine = my_share(self._recipe.train.batch_size)
        labels = torch.zeros(mine.stop - mine.start, dtype=torch.long, device=device)
        shape = (views.per_image * len(labels), views.size, views.size, views.channels)
        self.backward(torch.randn(shape, device=device).permute(0, 3, 1, 2), labels)
        self.network.model.load_state_dict(before)


def _online_probe(recipe: TrainingRecipe, network: Network) -> OnlineProbe | None:
    classes = len(network.model.classes)
    wanted = recipe.eval.enabled and recipe.eval.online_probe
    if recipe.train.supervised or not (wanted and classes):
        return None
    if classes > MOST_CLASSES:
        log.info(f"Leaving the online probe out, since data.path has {classes:,} classes.")
        return None
    return OnlineProbe(network)


def _distributed(model: torch.nn.Module, recipe: TrainingRecipe) -> DistributedDataParallel:
    # No step sends the buffers: only scoring reads them. torch 2.13 renamed the option.
    options = inspect.signature(DistributedDataParallel).parameters
    sync = "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
    no_sync: dict[str, Any] = {sync: False}
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **no_sync)
    if recipe.train.compress_gradients:
        ddp.register_comm_hook(None, bf16_compress_hook)
    return ddp
