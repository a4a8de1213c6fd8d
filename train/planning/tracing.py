"""Running the method's own step on fake tensors, to see what it takes of one rank.

They are fake CPU tensors and not meta ones, so autocast works, and attention keeps no scores.
"""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from train.encoders.blocks import blocks_in
from train.learning.forward import Forward, Inputs
from train.methods import Step
from train.network import Network
from train.planning import stand_ins
from train.planning.meter import Meter
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Sizes are in bytes. Those of weights are the whole model's."""

    weights: int
    trained: int
    outside_blocks: int
    largest_block: int
    buffers: int
    activations: dict[int, int]
    """The peak of all that a step makes, while each number of bytes of gradients is complete."""

    scoring: int
    """The peak for a batch that is scored."""

    flop: int
    """The arithmetic of all ranks in a step, without what chunks and recomputation repeat."""


def trace(recipe: TrainingRecipe, classes: Sequence[str], ranks: int, *, on_gpu: bool) -> Trace:
    """`train.precision` and `train.recompute` count as fp32 and false where they are `auto`."""
    recipe = replace(recipe, train=replace(recipe.train, compile=False, deterministic=False))
    autocast = stand_ins.autocast_of_a_gpu() if on_gpu else contextlib.nullcontext()
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with _quiet(), torch.random.fork_rng([]), stand_ins.first_rank_of(ranks) as world:
        network = Network(recipe, world.bound, classes, parallel=stand_ins.FakeWeights(fake))
        model = network.model
        forward = Forward(recipe, network, world, 1, network.parallel.wrap)
        trained = [each for each in model.parameters() if each.requires_grad]
        step, images = Meter(model.parameters()), math.ceil(recipe.train.batch_size / ranks)
        for each in trained:
            each.register_post_accumulate_grad_hook(step.take_gradient)
        with fake, autocast:
            with step:
                flop = _step(recipe, network, forward, images, step)
            with Meter(model.parameters()) as scoring:
                if recipe.eval.enabled:
                    count = recipe.eval.batch_size
                    network.features(torch.empty(count, *recipe.views.scored.shape), count)
    blocks = [_bytes(block.parameters()) for block in blocks_in(model)]
    return Trace(
        weights=_bytes(model.parameters()),
        trained=_bytes(trained),
        outside_blocks=max(0, _bytes(model.parameters()) - sum(blocks)),
        largest_block=max(blocks, default=0),
        buffers=_bytes(model.buffers()),
        activations=step.peaks,
        scoring=scoring.peak,
        flop=flop,
    )


def _step(
    recipe: TrainingRecipe, network: Network, forward: Forward, images: int, meter: Meter
) -> int:
    """Take the passes of `Learner.backward`, but of only one chunk. Return the step's FLOP."""
    config = recipe.train
    part = slice(None, None, config.chunks)
    groups = {
        name: torch.empty(images, views.per_image, *views.shape)[part]
        for name, views in recipe.views.by_group().items()
    }
    labels, places = torch.zeros(images, dtype=torch.long), range(images)[part]
    inputs = Inputs(groups, labels[part])
    now = Step(number=0, total=1, epoch=0, lr=0, peak_lr=1, batch_size=config.batch_size, seed=0)
    if config.chunks == 1:
        network.model.whole_loss(forward(0, inputs, places), labels, now)["loss"].backward()
        return meter.flop * config.batch_size // images

    with torch.no_grad():
        whole = {
            name: x.new_empty(images, *x.shape[1:]).requires_grad_(x.is_floating_point())
            for name, x in forward(0, inputs, places).items()
        }
    meter.flop = 0
    network.model.whole_loss(whole, labels, now)["loss"].backward()
    of_the_loss, meter.flop = meter.flop, 0
    pairs = [(x, whole[name].grad) for name, x in forward(0, inputs, places).items()]
    network.parallel.backward((x, d[part]) for x, d in pairs if x.requires_grad and d is not None)
    return int(config.batch_size * (of_the_loss / images + meter.flop / len(places)))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the model logs as it is built would be said twice."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
