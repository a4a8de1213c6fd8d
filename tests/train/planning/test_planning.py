import itertools
import re
from pathlib import Path

import pytest
import torch

from hpc.settings import recipe
from tests import forked
from tests.driver import DISTILL, EXACT, losses, metrics
from train.checkpoints import trial
from train.data.sets import Data
from train.distributed import world
from train.learning.learner import Learner
from train.planning import choosing, plan, stand_ins
from train.planning.choosing import GIB, Ranks, Way
from train.planning.meter import Meter
from train.planning.tracing import Trace, trace
from train.settings.config import METHODS, OptimConfig, TrainConfig

QUIET = ["train.device=cpu", "eval.enabled=false", "log.report=false", "log.trackers=[]"]

A_GPU = """
import torch
from train.distributed import device
name, memory = "NVIDIA H100 80GB HBM3", {}
device.bind = lambda *_: device.Bound(device=torch.device("cpu"), name=name, memory=memory)
"""
"""A prelude in which the CPU is described as a GPU with so many bytes."""


def loaded(name, *words):
    return recipe.load(name, [*QUIET, *words])


def compare_with_the_allocator(words):
    settings = Data.open(loaded("dinov2.yaml", *words), scoring=False).recipe
    (need,) = plan.make(settings, (), Ranks(1, 1), on_gpu=False).needs.values()
    count, views = settings.train.batch_size, settings.views.by_group()
    with (
        world.join(settings, *world.take_place(settings), same={}) as ranks,
        torch.profiler.profile(profile_memory=True) as profiler,
    ):
        learner = Learner(settings, ranks)
        groups = {name: torch.randn(count * x.per_image, *x.shape) for name, x in views.items()}
        main = groups.pop("main")
        for _ in range(2):
            learner.learn(main, torch.zeros(count, dtype=torch.long), 0.01, groups)
    events = [each for each in profiler.profiler.kineto_results.events() if each.nbytes()]
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    assert need.tensors == pytest.approx(max(itertools.accumulate(changes)), rel=0.1)


@pytest.mark.parametrize(
    "words", ["train.recompute=false", "train.recompute=true train.chunk_size=16"]
)
def test_the_plan_has_the_peak_that_torchs_allocator_reaches(words):
    forked.call(compare_with_the_allocator, ["train.batch_size=32", *words.split()])


@pytest.mark.parametrize("more", [[], ["train.recompute=true", "train.chunk_size=12"]], ids=str)
def test_the_arithmetic_is_that_of_a_vit_on_paper(more):
    words = ["model.backbone=vit", "model.vit_width=48", "model.vit_depth=2", "views.size=64"]
    settings = loaded(
        "supervised-mnist.yaml", "data.path=demo", "train.batch_size=24", *words, *more
    )
    width, tokens = 48, 17
    block = 24 * tokens * width**2 + 4 * tokens**2 * width
    embedding, head = 2 * 64 * 64 * 3 * width, 2 * width * 2
    # The backward pass takes twice the forward one, but the pixels get no gradient.
    expected = 24 * (3 * (2 * block + head) + 2 * embedding)
    assert trace(settings, ["a", "b"], 3, on_gpu=True).flop == expected


def test_a_depthwise_convolution_takes_twice_its_arithmetic_backwards():
    with Meter([]) as meter:
        torch.nn.Conv2d(8, 8, 3, groups=8)(
            torch.ones(1, 8, 7, 7, requires_grad=True)
        ).sum().backward()
    assert meter.flop == 3 * 2 * 8 * 5**2 * 3**2


@pytest.mark.parametrize("method", sorted({*METHODS} - {"supervised", "dinov2", "distill"}))
def test_every_method_is_traced_as_one_of_many_gpus(method):
    few, many = (
        trace(loaded(f"{method}.yaml", "train.precision=bf16"), (), ranks, on_gpu=True)
        for ranks in (2, 8)
    )
    assert max(few.activations.values()) > max(many.activations.values())
    assert not torch.distributed.is_initialized()


def test_a_fixed_teacher_adds_its_forward_pass_to_the_plan():
    def flop(size):
        settings = trial.prepared(loaded(*DISTILL, f"method.teacher_size={size}"))
        return trace(settings, (), 8, on_gpu=True).flop

    assert flop(56) > flop(28)


def test_norms_and_softmax_take_fp32_as_under_a_gpus_autocast():
    x = torch.ones(2, 2, dtype=torch.bfloat16)

    def dtypes():
        with torch.autocast("cpu"):
            return {torch.nn.LayerNorm(2)(x).dtype, x.softmax(1).dtype, x.log_softmax(1).dtype}

    with stand_ins.autocast_of_a_gpu():
        assert dtypes() == {torch.float32}
    assert dtypes() == {torch.bfloat16}


@pytest.mark.parametrize(
    ("gib", "ranks", "keys", "expected"),
    [
        (141, Ranks(64, 8), {}, (False, False)),
        (80, Ranks(64, 8), {}, ("node", False)),
        (80, Ranks(8, 8), {}, ("all", False)),
        (80, Ranks(8, 1), {}, ("all", False)),
        (80, Ranks(1, 1), {}, (False, True)),
        (64, Ranks(64, 8), {}, ("all", False)),
        (60, Ranks(64, 8), {}, (False, True)),
        (24, Ranks(64, 8), {}, ("node", True)),
        (8, Ranks(64, 8), {}, ("all", True)),
        (80, Ranks(64, 8), {"shard": False}, (False, True)),
        (141, Ranks(64, 8), {"shard": "all"}, ("all", False)),
        (24, Ranks(64, 8), {"recompute": False}, ("all", False)),
    ],
)
def test_auto_takes_the_fastest_way_that_fits(gib, ranks, keys, expected):
    """The state is 40 GiB, and the activations are 52 GiB, or 8 if they are recomputed."""

    def need(way):
        traced = Trace(
            weights=16 * GIB, trained=8 * GIB, outside_blocks=0, largest_block=GIB // 4, buffers=0,
            activations={8 * GIB: (8 if way.recompute else 52) * GIB}, scoring=0, flop=0,
        )  # fmt: skip
        return choosing.memory(traced, way, ranks, OptimConfig(name="adamw"), chunks=1)

    needs = {way: need(way) for way in choosing.ways(TrainConfig(**keys), ranks)}
    assert choosing.choose(needs, gib * GIB) == Way(*expected)


@pytest.mark.parametrize(
    ("shard", "chunks", "expected"), [(False, 1, 900), ("all", 1, 800 + 40), ("all", 2, 900)]
)
def test_a_sharded_ranks_gradients_come_only_as_its_activations_go(shard, chunks, expected):
    """Of a rank's 100 bytes of gradients, none exist at the first peak, and 90 at the second."""
    traced = Trace(
        weights=400, trained=400, outside_blocks=0, largest_block=0, buffers=0,
        activations={0: 900, 360: 850, 400: 0}, scoring=0, flop=0,
    )  # fmt: skip
    need = choosing.memory(traced, Way(shard, False), Ranks(4, 4), OptimConfig(), chunks)
    assert need.activations == expected


def test_a_job_on_small_gpus_shards_itself_and_logs_its_share_of_their_peak():
    words = ["train", "mae.yaml", *QUIET, "train.steps=2", "train.batch_size=32", "run.dir=run"]
    output = forked.hpc(*words, "train.precision=bf16", ranks=2, prelude=A_GPU.format(1))
    assert "The run takes train.shard=all train.recompute=true." in output
    assert re.search(r"TFLOP/s a GPU \(\d+% of its peak\)", output)

    parts = list(Path("run/checkpoints").glob("step-00000002*/*"))
    planned = float(re.search(r"a checkpoint ([\d.]+) MiB", output)[1]) * 2**20
    assert len(parts) == 2
    assert planned == pytest.approx(sum(each.stat().st_size for each in parts), rel=0.15)

    line = metrics("run")[-1]
    flop = trace(loaded("mae.yaml", "train.batch_size=32"), (), 1, on_gpu=False).flop
    assert line["peak_fraction"] == pytest.approx(flop / line["step_s"] / (2 * 989e12), rel=0.01)


def test_a_model_that_cannot_be_traced_trains_all_the_same_and_a_cpu_does_not_try():
    Path("mine.py").write_text(
        "import torch\n"
        "class net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(192, 9)\n"
        "    def forward(self, x): return super().forward(x.flatten(1)) / (1 + x.max().item())\n"
    )
    words = ["train", *EXACT, *QUIET, "model.backbone=mine:net", "views.size=8"]
    output = forked.hpc(*words, "run.dir=gpu", prelude=A_GPU.format(80 * GIB))
    assert output.count("There is no plan, since the model can't be traced") == 1
    assert "plan" not in forked.hpc(*words, "run.dir=cpu").replace(str(Path.cwd()), "")
    assert losses("gpu") == losses("cpu") != []


def test_a_run_that_cannot_fit_is_refused_with_what_would_and_keys_are_a_way_through():
    words = ["submit", "simclr.yaml", "--dry-run", "cluster.gpus_per_node=2", "views.size=2048"]
    words += ["cluster.sbatch.gres=gpu:t4:2", "eval.enabled=false"]
    refusal = forked.hpc(*words, expect=2)
    chunks, keys = re.search(r"fit with \d+ GPUs or (\S+)\. .* pass (.*)\.", refusal).groups()
    assert "may not fit" in forked.hpc(*words, *keys.split())
    output = forked.hpc(*words, chunks)
    assert "On GPUs of 16 GiB, it takes" in output
    assert "may not fit" not in output
