"""The parts of test_every_method.py that run on a rank. One process takes all methods in turn."""

import functools

import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from hpc.settings import recipe
from train.data.sets import Data
from train.distributed import world
from train.distributed.collectives import my_share, sum_over_ranks
from train.learning.learner import Learner


class Waits(TorchDispatchMode):
    """Notes each operator that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            self.found.append(str(operator))
        return operator(*args, **kwargs or {})


def take(recipes, more, out):
    """Take two steps of each recipe, and save what came of them."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    first, results = recipe.load("simclr.yaml", more), {}
    with world.join(first, *world.take_place(first), same={}) as ranks:
        for name, (file, *words) in recipes.items():
            torch.compiler.reset()
            settings = Data.open(recipe.load(file, [*words, *more]), scoring=False).recipe
            results[name] = _two_steps(settings, ranks)
        if ranks.rank == 0:
            torch.save(results, out)


def _two_steps(settings, ranks):
    learner, count = Learner(settings, ranks, ["a", "b"]), settings.train.batch_size
    random, mine, losses = torch.Generator().manual_seed(0), my_share(count), []
    graphs, waits = counters["stats"]["unique_graphs"], Waits()
    for _ in range(2):
        groups = {
            name: torch.randn(count, each.per_image, *each.shape[::-1], generator=random)[mine]
            .flatten(0, 1)
            .permute(0, 3, 1, 2)
            for name, each in settings.views.by_group().items()
        }
        step = functools.partial(learner.learn, groups.pop("main"), torch.arange(count)[mine] % 2)
        if learner.is_compiled:
            losses.append(step(0.01, groups)["loss"])
        else:
            with waits:
                losses.append(step(0.01, groups)["loss"])
    state, weights = learner.network.model.state_dict(), [*learner.network.model.parameters()]
    return {
        "losses": sum_over_ranks(torch.stack(losses)),
        "model": {
            name: each.full_tensor() if hasattr(each, "full_tensor") else each
            for name, each in state.items()
        },
        "share held": sum(getattr(x, "_local_tensor", x).numel() for x in weights)
        / sum(x.numel() for x in weights),
        "waits": waits.found,
        "later graphs": counters["stats"]["unique_graphs"] - graphs,
        "breaks": list(counters.pop("graph_break", ())),
        "compiled": learner.is_compiled,
    }
