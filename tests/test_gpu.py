"""Training on real GPUs. These need neither DALI nor any package for development but pytest."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch

from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, hpc, losses, metrics, status

pytestmark = pytest.mark.gpu

BARE = ["log.trackers=[]", "log.report=false", "data.backend=torchvision"]
SAME_VIEWS = [*EXACT, *BARE, "data.device=cpu"]


def gpus(least):
    if torch.cuda.device_count() < least:
        pytest.skip(f"it needs {least} GPUs")
    return least


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("more", [[], ["optim.name=lars", "train.chunk_size=50"]], ids=str)
def test_gpus_log_the_losses_of_a_cpu(ranks, more):
    forked.hpc("train", *SAME_VIEWS, *more, "train.device=cuda", "run.dir=gpu", ranks=gpus(ranks))
    forked.hpc("train", *SAME_VIEWS, *more, "train.device=cpu", "run.dir=cpu")
    assert_same_losses("gpu", "cpu")


def test_each_rank_binds_its_own_gpu_and_nccl_joins_them():
    count = gpus(max(2, torch.cuda.device_count()))
    output = hpc("submit", *EXACT, *BARE, "cluster.launcher=local", "run.dir=run")
    assert [rank["device"] for rank in status("run")["ranks"]] == [
        f"cuda:{n}" for n in range(count)
    ]
    assert "NCCL sends by" in output


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns_from_views_made_on_the_gpu(precision):
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    words = [*BARE, *["data.backend=dali"] * bool(has_dali), f"train.precision={precision}"]
    ranks = min(2, torch.cuda.device_count())
    forked.hpc("train", "simclr.yaml", *words, "train.device=cuda", "run.dir=run", ranks=ranks)
    before, after = (line for line in metrics("run") if "linear_top1" in line)
    assert after["linear_top1"] > before["linear_top1"] + 0.05


def test_a_resumed_run_is_bit_identical():
    words = ["train", *EXACT, *BARE, "train.device=cuda", "train.precision=auto"]
    words += ["train.deterministic=true", "eval.enabled=true", "eval.bank_size=500"]
    forked.hpc(*words, "run.dir=unbroken")
    forked.hpc(*words, "run.dir=run", prelude=STOP_AT_FOUR, expect=75)
    forked.hpc(*words, "run.dir=run")
    assert losses("run") == losses("unbroken")
    assert len(losses("run")) == 10


def test_a_step_that_does_not_log_never_waits_for_the_gpu():
    forbid = """
import torch
from train.learner import Learner
def learn(self, *arguments, learn=Learner.learn):
    torch.cuda.set_sync_debug_mode("error" if self.step > 2 else "default")
    figures = learn(self, *arguments)
    torch.cuda.set_sync_debug_mode("default")
    return figures
Learner.learn = learn
"""
    words = [*EXACT, *BARE, "train.device=cuda", "train.precision=fp32", "optim.name=lars"]
    words += ["eval.enabled=true", "eval.bank_size=500", "run.dir=run"]
    forked.hpc("train", *words, prelude=forbid, ranks=min(2, torch.cuda.device_count()))
    assert json.loads(Path("run/status.json").read_text())["step"] == 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 4, 4)], ids=str)
def test_shared_batch_norm_is_torchs_own(dtype, shape):
    forked.call(_compare_batch_norms, dtype, shape)


def _compare_batch_norms(dtype, shape):
    import torch.distributed as dist

    from train.batchnorm import SharedBatchNorm

    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    results = []
    for wrap in (lambda layer: layer, lambda layer: SharedBatchNorm(layer, None)):
        torch.manual_seed(0)
        layer = (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(5).cuda()
        x = torch.randn(shape, device="cuda", dtype=dtype)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        y = wrap(layer)(x.requires_grad_())
        y.backward(torch.randn(shape, device="cuda", dtype=dtype))
        results.append((y, x.grad, layer.weight.grad, layer.running_var))
    tolerance = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    dist.destroy_process_group()
