"""Training on real GPUs. These need neither DALI nor any package for development but pytest.

With --rehearse they run on the CPU, so that a mistake in a test costs no GPU time.
"""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from tests import forked
from tests.driver import (
    DISTILL,
    EXACT,
    STOP_AT_FOUR,
    assert_same_losses,
    hpc,
    losses,
    metrics,
    status,
)

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
UP_TO_TWO = min(2, GPUS or 2)

BARE = ["log.trackers=[]", "log.report=false", "train.compile=false", f"train.device={DEVICE}"]
SAME_VIEWS = [*EXACT, *BARE, "data.backend=opencv"]

AS_MANY = "from train.distributed import collectives; collectives.act_as_one_of_many()\n"
"""With this prelude, a single GPU runs shared batch norm and every collective."""


def needs_gpus(least):
    if least > GPUS:
        pytest.skip(f"it needs {least} GPUs" if least > 1 else "it needs a GPU")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "more", [[], ["optim.name=lars", "train.chunk_size=50"], ["train.compile=true"]], ids=str
)
def test_gpus_log_the_losses_of_a_cpu(ranks, more):
    if GPUS:
        needs_gpus(ranks)
    forked.hpc("train", *SAME_VIEWS, *more, "run.dir=gpu", ranks=ranks, prelude=AS_MANY)
    on_cpu = ["train.device=cpu", "train.compile=false", "run.dir=cpu"]
    forked.hpc("train", *SAME_VIEWS, *more, *on_cpu)
    assert_same_losses("gpu", "cpu")


@pytest.mark.parametrize("method", ["dinov2", "mae", "swav", "lejepa"])
def test_masks_drop_path_and_groups_of_views_give_the_losses_of_a_cpu(method):
    words = ["train", f"{method}.yaml", *BARE, "train.steps=10", "train.batch_size=16"]
    words += ["train.precision=fp64", "eval.enabled=false", "data.backend=opencv"]
    words += ["model.drop_path=0.2"] * (method in ("dinov2", "mae"))
    forked.hpc(*words, "run.dir=gpu", prelude=AS_MANY)
    forked.hpc(*words, "train.device=cpu", "run.dir=cpu")
    assert_same_losses("gpu", "cpu")


@pytest.mark.parametrize(
    "start", [DISTILL, ["mae.yaml", "train={anchor: 9, last_blocks: 1}"]], ids=["distill", "anchor"]
)
def test_a_second_encoder_and_a_set_of_masks_give_the_losses_and_scores_of_a_cpu(start):
    for number, blocks in enumerate(np.random.default_rng(0).integers(0, 3, (40, 4, 4), np.uint8)):
        mask = blocks.repeat(8, 0).repeat(8, 1)
        for folder, pixels in (("images", 100 * mask), ("masks", mask)):
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"set/{folder}/{number}.png", pixels)
    words = ["train", *start, *BARE, "train.steps=10", "train.batch_size=16", "eval.bank_size=200"]
    words += ["train.precision=fp64", "data.backend=opencv"]
    words += ["eval.sets.blocks={path: set, masks: masks, val_fraction: 0.5}"]
    forked.hpc(*words, "run.dir=gpu", prelude=AS_MANY)
    forked.hpc(*words, "train.device=cpu", "run.dir=cpu")
    assert_same_losses("gpu", "cpu")
    found, expected = (
        [x for x in metrics(run) if "blocks/miou" in x][-1] for run in ("gpu", "cpu")
    )
    for name in ("blocks/miou", "blocks/miou_low", "linear_top1"):
        assert found[name] == pytest.approx(expected[name], abs=0.01)


def test_a_sharded_and_recomputed_run_resumes_with_the_losses_of_a_cpu():
    words = ["train", "dinov2.yaml", *BARE, "train.steps=10", "train.batch_size=16"]
    words += ["train.precision=fp64", "eval.bank_size=100", "data.backend=opencv"]
    sharded = [*words, "train.shard=all", "train.recompute=true", "run.dir=gpu"]
    output = forked.hpc(*sharded, ranks=UP_TO_TWO, prelude=STOP_AT_FOUR, expect=75)
    assert "The run takes train.shard=all train.recompute=true." in output
    forked.hpc(*sharded, ranks=UP_TO_TWO)
    forked.hpc(*words, "train.device=cpu", "eval.enabled=false", "run.dir=cpu")
    assert_same_losses("gpu", "cpu")


def test_each_rank_binds_its_own_gpu_and_nccl_joins_them():
    needs_gpus(2)
    output = hpc("submit", *EXACT, *BARE, "cluster.launcher=local", "run.dir=run")
    assert [rank["device"] for rank in status("run")["ranks"]] == [f"cuda:{n}" for n in range(GPUS)]
    assert "NCCL sends by" in output


@pytest.mark.parametrize(
    "more", [["train.precision=fp16"], ["train.compile=auto"]], ids=["fp16", "the defaults"]
)
def test_mixed_precision_learns(more):
    if not GPUS:  # A CPU's convolutions are very slow in fp16.
        more = [word.replace("fp16", "bf16") for word in more]
    words = ["train", "simclr.yaml", *BARE, *more, "run.dir=run"]
    output = forked.hpc(*words, ranks=UP_TO_TWO, prelude=AS_MANY)
    before, after = (line for line in metrics("run") if "linear_top1" in line)
    assert after["linear_top1"] > before["linear_top1"] + 0.05
    assert "compiling failed" not in output


def test_a_resumed_run_is_bit_identical():
    words = ["train", *EXACT, *BARE, "train.precision=auto", "train.deterministic=true"]
    words += ["eval.enabled=true", "eval.bank_size=500"]
    forked.hpc(*words, "run.dir=unbroken", prelude=AS_MANY)
    forked.hpc(*words, "run.dir=run", prelude=AS_MANY + STOP_AT_FOUR, expect=75)
    forked.hpc(*words, "run.dir=run", prelude=AS_MANY)
    assert losses("run") == losses("unbroken")
    assert len(losses("run")) == 10


def test_a_step_that_does_not_log_never_waits_for_the_gpu():
    """The ban lasts from step 3 to step 9, so it covers the loader's uploads too."""
    forbid = """
import torch
from train.learning.learner import Learner
def update(self, lr, update=Learner.update):
    update(self, lr)
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("error" if 2 < self.step < 9 else "default")
Learner.update = update
"""
    words = [*SAME_VIEWS, "train.precision=fp32", "optim.name=lars", "log.every_steps=10"]
    words += ["eval.enabled=true", "eval.bank_size=500", "run.dir=run"]
    forked.hpc("train", *words, prelude=AS_MANY + forbid, ranks=UP_TO_TWO)
    assert json.loads(Path("run/status.json").read_text())["step"] == 10


def test_shared_batch_norm_is_torchs_own():
    forked.call(_compare_batch_norms)


def _compare_batch_norms():
    import torch.distributed as dist

    from train.distributed.batchnorm import SharedBatchNorm

    def results(shape, dtype, wrap):
        torch.manual_seed(0)
        layer = (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(5).to(DEVICE)
        x = torch.randn(shape, device=DEVICE, dtype=dtype)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        y = wrap(layer)(x.requires_grad_())
        y.backward(torch.randn(shape, device=DEVICE, dtype=dtype))
        return y, x.grad, layer.weight.grad, layer.running_var

    dist.init_process_group("nccl" if GPUS else "gloo")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for shape in ((6, 5), (6, 5, 4, 4)):
            tolerance = 20 * torch.finfo(dtype).eps
            theirs = results(shape, dtype, lambda layer: layer)
            ours = results(shape, dtype, lambda layer: SharedBatchNorm(layer, None))
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    dist.destroy_process_group()
