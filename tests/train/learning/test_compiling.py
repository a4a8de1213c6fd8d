"""The model under torch.compile, on two ranks that share batch norm."""

import json
import re
from pathlib import Path

import pytest

from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, hpc, losses

pytestmark = pytest.mark.slow

ON_CPUS = ["train", *EXACT, "train.device=cpu", "run.dir=run"]
SMALL = [*ON_CPUS, "model.backbone=mine:net", "views.size=8", "model.head_layers=1"]

COUNT = """
import json, torch
from torch._dynamo.utils import counters
from train.loop import Training
def run(self, run=Training.run):
    before = counters["stats"]["unique_graphs"]
    status = run(self)
    counts = {"graphs": before, "later_graphs": counters["stats"]["unique_graphs"] - before}
    counts |= {"breaks": sum(counters["graph_break"].values()), **counters["aot_autograd"]}
    counts["compiled"] = self.learner.is_compiled
    os.write(1, f"COUNTS {json.dumps(counts)}\\n".encode())
    return status
Training.run = run
"""

TRACE_ONLY = """
import functools, torch
torch.compile = functools.partial(torch.compile, backend="eager")
"""

AS_ON_A_GPU = """
from train.settings.config import TrainConfig
TrainConfig.compiles_on = lambda self, _: bool(self.compile)
"""

TRUST_THE_CPU = """
from torch._inductor import config
config.cpp.vec_isa_ok = True
"""
"""Otherwise torch builds and runs a trial program for each of the CPU's instruction sets."""

FEWER_BLOCKS = """
from torchvision.models import resnet, vision_transformer as vit
resnet._resnet = lambda kind, _, *rest, make=resnet._resnet, **more: (
    make(kind, [2, 1, 1, 1], *rest, **more)
)
vit._vision_transformer = lambda make=vit._vision_transformer, **more: (
    make(**more | {"num_layers": 2})
)
"""
"""The blocks that are left out repeat the code of these."""

BACKWARD_FAILS_ON_RANK_ONE = """
import functools, torch
from torch._dynamo.backends.common import aot_autograd
def backward(graph, inputs):
    if os.environ["RANK"] == "1":
        raise OSError("No space left on device")
    return graph
backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=backward)
torch.compile = functools.partial(torch.compile, backend=backend)
"""


def counts(output):
    found = [json.loads(each) for each in re.findall("COUNTS (.*)", output)]
    assert len(found) == 2
    return found


@pytest.fixture(autouse=True)
def _small_network():
    Path("mine.py").write_text(
        "from torch.nn import *\n"
        "def net(): return Sequential(Conv2d(3, 4, 4, 4), BatchNorm2d(4), Flatten(), Dropout(0.1))"
    )


@pytest.mark.parametrize(("backbone", "graphs"), [("resnet50", 1), ("vit_b_32", 2)])
def test_a_convnet_is_traced_whole_and_a_vit_block_by_block(backbone, graphs):
    """The input of torchvision's first block has other strides than those of the rest."""
    words = [f"model.backbone={backbone}", "views.size=32", "train.batch_size=5", "train.steps=1"]
    words += ["train.precision=fp32", "train.compile=true", "optim.name=sgd"]
    prelude = COUNT + TRACE_ONLY + FEWER_BLOCKS
    output = forked.hpc(*ON_CPUS, *words, ranks=2, prelude=prelude)
    assert ("as one graph" if backbone == "resnet50" else "block by block") in output
    for rank in counts(output):
        # One more graph is the trial of the compiler.
        assert (rank["graphs"], rank["later_graphs"], rank["breaks"]) == (graphs + 1, 0, 0)
        assert rank["compiled"]


def test_recomputed_blocks_share_their_compiled_code_though_their_rates_of_drop_path_rise():
    words = ["train", "dinov2.yaml", "model={vit_depth: 8, drop_path: 0.5}", "train.device=cpu"]
    words += ["train={batch_size: 12, steps: 2, precision: fp64}", "log.report=false"]
    words += ["eval.enabled=false", "log.trackers=[]"]
    more = ["train.compile=true", "train.recompute=true", "run.dir=run"]
    for rank in counts(forked.hpc(*words, *more, ranks=2, prelude=COUNT + TRACE_ONLY)):
        # After the trial come the teacher and the heads. The student's first block drops nothing,
        # which makes two kinds for each size of view. Its last one has less to do for small views.
        assert (rank["graphs"], rank["later_graphs"], rank["breaks"]) == (3 + 4 + 1, 0, 0)
    forked.hpc(*words, "run.dir=eager")
    assert losses("run") == pytest.approx(losses("eager"), rel=0, abs=1e-10)


def test_uneven_chunks_scoring_and_the_last_step_compile_nothing_more():
    words = ["train.batch_size=7", "train.chunk_size=5", "eval.enabled=true", "eval.bank_size=20"]
    output = forked.hpc(*SMALL, *words, "train.compile=true", ranks=2, prelude=COUNT + TRACE_ONLY)
    # Each size of chunk has a pass with gradients and one without. Rank 0 has 2 + 2 images.
    assert sorted(rank["graphs"] for rank in counts(output)) == [1 + 2, 1 + 4]
    assert [rank["later_graphs"] for rank in counts(output)] == [0, 0]


@pytest.mark.long
def test_compiled_losses_are_the_eager_ones_and_a_restart_finds_the_cache_warm():
    env = {"SIMCLR_HPC_CACHE": str(Path("cache").absolute())}
    words = [*SMALL, "train.batch_size=7"]
    assert "auto, which is off on a CPU" in forked.hpc(*words, "run.dir=eager", ranks=2)
    words += ["train.compile=true"]
    prelude = COUNT + TRUST_THE_CPU
    cold = forked.hpc(*words, ranks=2, env=env, prelude=prelude + STOP_AT_FOUR, expect=75)
    warm = forked.hpc(*words, ranks=2, env=env, prelude=prelude)
    assert_same_losses("run", "eager")
    assert '"autograd_cache_miss": 2' in cold
    assert [rank["autograd_cache_hit"] for rank in counts(warm)] == [2, 2]
    assert all(list(Path(f"cache/compiled/rank-{rank}/fxgraph").iterdir()) for rank in (0, 1))


def test_without_a_compiler_true_fails_in_words():
    env = {"CXX": "/nowhere/g++", "SIMCLR_HPC_CACHE": str(Path("cache").absolute())}
    output = hpc(*SMALL, "train.compile=true", env=env, expect=1)  # torch reads CXX on import.
    assert re.search("error: compiling failed on .*/nowhere/g", output)
    assert "Traceback" not in output


def test_if_compiling_fails_on_one_rank_auto_warns_and_all_ranks_train_eagerly():
    prelude = COUNT + AS_ON_A_GPU + BACKWARD_FAILS_ON_RANK_ONE
    output = forked.hpc(*SMALL, ranks=2, prelude=prelude)
    assert re.search("warning: the model is not compiled.*No space left", output)
    assert [rank["compiled"] for rank in counts(output)] == [False, False]
    forked.hpc(*SMALL, "run.dir=eager", ranks=2)
    assert losses("run") == losses("eager")
