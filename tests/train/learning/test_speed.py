"""What makes a step fast, checked by counting and never by the clock."""

import json
from pathlib import Path

import pytest

from hpc.settings import recipe
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, hpc, losses
from train.commands.bench import verdict

ON_CPUS = [*EXACT, "train.device=cpu", "run.dir=run"]

WATCH = """
import sys, torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from train.learning.learner import Learner

def note(name):
    caller = sys._getframe(2)
    while "site-packages" in caller.f_code.co_filename and "optim" not in caller.f_code.co_filename:
        caller = caller.f_back
    on_the_host = caller.f_code.co_name in ("any", "by_workers")
    if "site-packages" not in caller.f_code.co_filename and not on_the_host:
        os.write(1, f"WAITS after step {steps[-1]} {name} {caller.f_code.co_name}\\n".encode())

class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("cpu", "tolist", "numpy", "item", "tensor", "as_tensor"):
            note(function.__name__)
        return function(*args, **kwargs or {})

class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            note(str(operator))
        return operator(*args, **kwargs or {})

steps = []
from train.monitoring import stragglers
stragglers.EVERY_STEPS = 3
def update(self, lr, update=Learner.update):
    update(self, lr)
    steps.append(self.step)
    if self.step == 2:
        Functions().__enter__(), Operators().__enter__()
    if self.step == 9:
        sys.stdout.flush()
        os._exit(0)
Learner.update = update
"""


def test_only_a_step_that_logs_reads_a_value_from_the_device():
    """The vote on stopping and the loader's buffers are left out, because they are CPU tensors."""
    words = ["optim.name=lars", "eval.enabled=true", "eval.bank_size=20", "train.chunk_size=64"]
    output = forked.hpc("train", *ON_CPUS, *words, "log.every_steps=5", ranks=2, prelude=WATCH)
    waits = {line for line in output.splitlines() if line.startswith("WAITS")}
    assert "WAITS after step 5 tolist _measure" in waits
    assert {line.split()[3] for line in waits} == {"5"}


def test_the_model_gets_the_loaders_own_memory():
    spy = """
import torch
from train.learning.learner import Learner
def learn(self, views, *more, learn=Learner.learn):
    def compare(layer, given):
        same = given[0].data_ptr() == views.data_ptr()
        print("SAME", same and given[0].is_contiguous(memory_format=torch.channels_last))
    with self.network.model.encoder[0].register_forward_pre_hook(compare):
        return learn(self, views, *more)
Learner.learn = learn
"""
    output = forked.hpc("train", *ON_CPUS, "train.precision=fp32", prelude=spy)
    assert output.count("SAME True") == 10


@pytest.mark.slow
def test_bench_times_the_recipes_ranks_and_counts_their_collectives():
    words = ["simclr.yaml", "train.device=cpu", "train.batch_size=16", "--seconds=0.1", "--json"]
    output = hpc("bench", *words)
    found = json.loads(output[output.index("{") :])
    assert all(found[f"{part}_images_per_s"] > 0 for part in ("loader", "model", "step"))
    # Two for each of six batch norms, two for the gather, one for DDP and one for the probe.
    assert (found["world_size"], found["collectives_per_step"]) == (2, 16)
    output = forked.hpc("bench", *words, "train.batch_norm=gpu", "eval.enabled=false", ranks=2)
    assert '"collectives_per_step": 3,' in output
    assert list(found["backends"]) == ["opencv", "dali", "torchvision"]
    assert found["loader_images_per_s"] == found["backends"]["opencv"]


@pytest.mark.parametrize(("flags", "collectives"), [([], 1), (["--as-many"], 16)], ids=str)
def test_one_rank_can_run_the_collectives_of_many(flags, collectives):
    words = ["simclr.yaml", "train.device=cpu", "train.batch_size=16", "--seconds=0.01", "--json"]
    assert f'"collectives_per_step": {collectives},' in forked.hpc("bench", *words, *flags)


@pytest.mark.parametrize(
    ("rates", "bottleneck", "advice"),
    [
        ((9000, 5000, 2500, 2450), "model", "train.compile"),
        ((900, 880, 2500, 870), "storage", "hpc pack"),
        ((9000, 1500, 2500, 1400), "loader", "data.backend=dali"),
        ((9000, 2600, 2500, 1800), "loader", "data.backend=dali"),
    ],
)
def test_bench_names_the_bottleneck(rates, bottleneck, advice):
    figures = dict(
        zip(
            (f"{p}_images_per_s" for p in ("storage", "loader", "model", "step")),
            rates,
            strict=True,
        )
    )
    figures |= {"device": "cuda", "world_size": 8, "backend": "torchvision", "threads": 4}
    figures |= {"encoded": True, "sharded": False, "blocks": False, "compiled": False}
    figures["backends"] = {"torchvision": rates[1], "opencv": 4000, "dali": 6000}
    found, changes = verdict(figures, recipe.load("simclr.yaml"))
    assert (found, advice in changes[0]) == (bottleneck, True)


def test_a_starved_run_warns_once_and_a_profile_shows_the_wait():
    slow_storage = """
import time
from pipelines.stores.published import ArraySource
from train.monitoring import monitor
monitor.STARVED_OVER_STEPS = 5
ArraySource.fetch = lambda *given, fetch=ArraySource.fetch: time.sleep(0.1) or fetch(*given)
"""
    words = ["train.steps=16", "train.batch_size=4", "log.profile_steps=3"]
    output = forked.hpc("train", *ON_CPUS, *words, prelude=slow_storage)
    assert output.count("of the time goes on waiting for data") == 1
    events = json.loads(Path("run/logs/attempt-001/trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert [names.count(name) for name in ("waiting for a batch", "gradients", "update")] == [3] * 3


def test_compressed_gradients_are_only_rounded(exact_run):
    forked.hpc("train", *ON_CPUS, "train.compress_gradients=true", ranks=2)
    assert losses("run") == pytest.approx(losses(exact_run), abs=0.05)
    assert losses("run") != pytest.approx(losses(exact_run), abs=1e-7)


def test_dropout_repeats_after_a_stop():
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Dropout(), Linear(192, 9))"
    )
    words = ["train", *ON_CPUS, "model.backbone=mine:net", "views.size=8", "run.code=mine.py"]
    forked.hpc(*words, "run.dir=unbroken")
    forked.hpc(*words, prelude=STOP_AT_FOUR, expect=75)
    forked.hpc(*words)
    assert_same_losses("run", "unbroken")
    Path("mine.py").unlink()  # The snapshot has it.
    forked.hpc("export", "run", "--out=mine.pt")
