"""The learner takes one training step. It holds all the state that a checkpoint needs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipelines.config import MAIN_GROUP
from pipelines.plan import image_keys
from train.distributed import batchnorm
from train.distributed.collectives import my_share
from train.distributed.parallel import Parallel, Replicated
from train.distributed.world import World
from train.encoders.blocks import blocks_in
from train.evaluation.online_probe import MOST_CLASSES, OnlineProbe
from train.learning import out_of_memory, profiling
from train.learning.chunks import Chunked
from train.learning.forward import Forward, Inputs
from train.learning.schedule import Schedule
from train.learning.updater import Updater
from train.methods import Method, Metrics, Outputs, Step
from train.network import Network
from train.settings.config import TrainConfig
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

Groups = Mapping[str, Tensor] | None
"""The further groups of views, as the loader gives them."""


class Learner:
    def __init__(
        self, recipe: TrainingRecipe, world: World, classes: Sequence[str] = (),
        steps_per_epoch: int = 1, load_first_weights: Callable[[Method], None] | None = None,
    ) -> None:  # fmt: skip
        def start(method: Method) -> None:
            if load_first_weights:
                load_first_weights(method)
            batchnorm.share_statistics(method, recipe.train.batch_norm, world)

        self.step = 0
        self.total_steps = recipe.train.steps or recipe.train.epochs * steps_per_epoch
        self.schedule = Schedule.of(recipe, steps_per_epoch, self.total_steps)
        self._parallel = _parallel(recipe.train, world)
        self.network = Network(recipe, world.bound, classes, start, self._parallel)
        self.features = torch.empty(0)
        """The encoder's features for the last batch, shaped (images, views, width)."""

        self.projections: Tensor | None = None
        """The same for the head's output, if the method has one."""

        self._recipe = recipe
        self._world = world
        self._steps_per_epoch = steps_per_epoch
        self._outputs: Outputs = {}
        self._method = self.network.model
        self._forward = Forward(recipe, self.network, world, steps_per_epoch, self._parallel.wrap)
        self._updater = Updater(recipe, self.network, self._now())
        self._probe = _online_probe(recipe, self.network)
        self._rehearse()

    @property
    def is_compiled(self) -> bool:
        return self._forward.compiler.is_on

    @property
    def has_a_new_optimizer(self) -> bool:
        return self._updater.starts_afresh

    def learn(self, views: Tensor, labels: Tensor, lr: float, groups: Groups = None) -> Metrics:
        """Take one step."""
        labels = self.network.on_device(labels)
        with profiling.span("gradients"):
            metrics = self.backward(views, labels, groups, lr)
        if self._probe:
            metrics |= self._probe.learn(self.features[:, 0], labels, self._recipe.train.batch_size)
        with profiling.span("update"):
            self.update(lr)
        return metrics

    def backward(
        self, views: Tensor, labels: Tensor, groups: Groups = None, lr: float = 0.0
    ) -> Metrics:
        """Set the gradients to the global batch's. The views and the labels are this rank's."""
        self._updater.zero_grad()
        config, world, network = self._recipe.train, self._world, self.network
        mine = my_share(config.batch_size)
        keys = torch.from_numpy(image_keys(self._recipe.run.seed, self.step, mine))
        views_by_group = {
            name: network.on_device(rows).unflatten(0, (len(labels), -1))
            for name, rows in {MAIN_GROUP: views, **(groups or {})}.items()
        }
        inputs = Inputs(views_by_group, network.on_device(keys))
        forward, places = partial(self._forward, self.step), range(mine.start, mine.stop)
        chunked = Chunked(forward, inputs, config.chunks, places)
        with out_of_memory.explained(
            self._recipe, network.precision, world.size, world.bound.memory
        ):
            outputs = (
                chunked.outputs(self._method) if config.chunks > 1 else forward(inputs, places)
            )
            metrics = self._method.whole_loss(outputs, labels, self._now(lr))
            # The ranks take the mean of their gradients, and the parts of the loss need their sum.
            scaled = self._updater.scaler.scale(metrics["loss"] * world.size)
            if config.chunks == 1:
                self._parallel.backward([(scaled, None)])
            else:
                scaled.backward()
                gradients = {name: output.grad for name, output in outputs.items()}
                chunked.backward(gradients, self._parallel)
            self._parallel.collect_gradients()
        self._outputs = {name: output.detach() for name, output in outputs.items()}
        self.features = self._outputs["features"]
        self.projections = None if self._method.classifies else self._outputs.get("projections")
        return {name: value.detach() for name, value in metrics.items()}

    def update(self, lr: float) -> None:
        step = self._now(lr)
        if self._updater.update(step):
            with torch.no_grad(), self._parallel.editing():
                self._method.after_step(self._outputs, step)
        self._outputs = {}
        self.step += 1

    def state_dict(self) -> dict[str, Any]:
        weights = self._method.state_dict()
        for name, _ in self._method.named_parameters(remove_duplicate=False):
            weights[name] = self._parallel.to_save(weights[name])
        return {
            "step": self.step,
            "classes": self._method.classes,
            "model": weights,
            "network": self._method.network,
            **self._updater.state_dict(),
            "probe": self._probe.state_dict() if self._probe else None,
            **self._forward.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint. Hyperparameters come from the recipe, so that --force can change
        them."""
        self.step = state["step"]
        with self._parallel.loading():
            self._method.load_weights(state["model"])
        self._updater.load_state_dict(state)
        self._forward.load_state_dict(state)
        if self._probe and state.get("probe") and state["classes"] == self._method.classes:
            self._probe.load_state_dict(state["probe"])

    def _now(self, lr: float = 0.0) -> Step:
        recipe = self._recipe
        return Step(
            number=self.step,
            total=self.total_steps,
            epoch=self.step / self._steps_per_epoch,
            lr=lr,
            peak_lr=recipe.optim.peak_lr(recipe.train.batch_size),
            batch_size=recipe.train.batch_size,
            seed=recipe.run.seed,
            left=self.schedule.cosine(self.step),
        )

    def _rehearse(self) -> None:
        """Run one forward and backward pass on noise, and then restore the model.

        DDP regroups the gradients after its first pass, which changes the order of their sums.
        Without this a resumed run would differ from an unbroken one in the last bit. It is also
        the pass that compiles the model, for every shape that a step has.
        """
        before = {name: each.clone() for name, each in self._method.named_buffers()}
        config, device = self._recipe.train, self._world.device
        mine = my_share(config.batch_size)
        labels = torch.zeros(mine.stop - mine.start, dtype=torch.long, device=device)
        noise = {}
        for name, views in self._recipe.views.by_group().items():
            channels, *others = views.shape
            shape = (views.per_image * len(labels), *others, channels)
            noise[name] = torch.randn(shape, device=device).movedim(-1, 1)
        main = noise.pop(MAIN_GROUP)
        self._forward.rehearse(lambda: self.backward(main, labels, noise))
        for name, each in self._method.named_buffers():
            each.copy_(before[name])


def _parallel(config: TrainConfig, world: World) -> Parallel:
    if not config.is_sharded:
        return Replicated(compress_gradients=config.compress_gradients)
    from train.distributed.sharded import Sharded  # FSDP2 takes half a second to import.

    def blocks(method: Method) -> list[torch.nn.Module]:
        """Rank 0 runs a classifier's head alone, so it must stay gathered."""
        return blocks_in(method.encoder if method.classifies else method)

    return Sharded(world, str(config.shard), blocks, compress_gradients=config.compress_gradients)


def _online_probe(recipe: TrainingRecipe, network: Network) -> OnlineProbe | None:
    classes = len(network.model.classes)
    wanted = recipe.eval.enabled and recipe.eval.online_probe
    if network.model.classifies or not (wanted and classes):
        return None
    if classes > MOST_CLASSES:
        log.info(f"Leaving the online probe out, since data.path has {classes:,} classes.")
        return None
    return OnlineProbe(network)
