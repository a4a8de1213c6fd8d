"""A sharded run, from its first weights to its export. test_every_method.py has its steps."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpc import load_encoder
from hpc.storage.runfolder import RunFolder
from tests import forked
from tests.driver import STOP_AT_FOUR, checkpoint, hpc, losses, metrics, photo_folder
from train.checkpoints.stored import Joined

slow = pytest.mark.slow

DINOV2 = ["train", "dinov2.yaml", "train.steps=6", "train.batch_size=7", "train.device=cpu"]
DINOV2 += ["train.precision=fp64", "model={vit_depth: 2, drop_path: 0.3}", "optim.warmup_epochs=0"]
DINOV2 += ["method.frozen_epochs=0", "log={report: false, trackers: []}", "eval.batch_size=8"]
SHARDED = "train.shard=all"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An unbroken run on one rank, and one that was stopped at step 4 on three sharded ranks."""
    folder = tmp_path_factory.mktemp("sharded")
    photo_folder(folder / "train", 18, ("ant", "bee"))
    photo_folder(folder / "val", 10, ("ant", "bee"), first_seed=18)
    words = [*DINOV2, f"data.path={folder}/train", f"data.val_path={folder}/val"]
    forked.hpc(*words, f"run.dir={folder}/whole", "checkpoint={every_steps: 2, keep: 3}")
    stopped = [SHARDED, f"run.dir={folder}/stopped", "checkpoint.every_steps=2"]
    forked.hpc(*words, *stopped, ranks=3, prelude=STOP_AT_FOUR, expect=75)
    return folder, words


def assert_alike(run, other, step):
    ours, theirs = (checkpoint(each, step) for each in (run, other))
    for key in ("model", "optimizer"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=1e-8)
    assert losses(run) == pytest.approx(losses(other)[:step], rel=0, abs=1e-8)


def scores(run):
    return [(each["knn_top1"], each["linear_top1"]) for each in metrics(run) if "knn_top1" in each]


@slow
@pytest.mark.parametrize(("shard", "ranks", "nodes"), [("false", 2, 1), ("node", 4, 2)])
def test_it_goes_on_with_other_ranks_sharded_or_not(runs, shard, ranks, nodes):
    shutil.copytree(runs[0] / "stopped", "run")
    said = forked.hpc("train", "run", f"train.shard={shard}", ranks=ranks, nodes=nodes)
    assert "warning" not in said.lower()
    assert_alike("run", runs[0] / "whole", 6)
    assert scores("run") == scores(runs[0] / "whole")
    assert len(list(Path("run/checkpoints").glob("*6.pt/*"))) == (4 if shard == "node" else 0)


@slow
def test_a_whole_checkpoint_goes_on_sharded(runs):
    shutil.copytree(runs[0] / "whole", "run")
    Path("run/checkpoints/step-00000006.pt").unlink()
    assert "Going on from step 4" in forked.hpc("train", "run", SHARDED, ranks=2)
    assert_alike("run", runs[0] / "whole", 6)


@slow
def test_one_process_exports_and_embeds_it(runs):
    for name in ("stopped", "whole"):
        forked.hpc("export", runs[0] / name, "--step=4", f"--out={name}.safetensors")
        forked.hpc("embed", runs[0] / name, runs[0] / "val", "--step=4", f"--out={name}.npz")
    ours, theirs = (safetensors.torch.load_file(f"{x}.safetensors") for x in ("stopped", "whole"))
    torch.testing.assert_close(ours, theirs)
    teacher = checkpoint(runs[0] / "whole", 4)["model"]["teacher.encoder.blocks.1.mlp.fc1.weight"]
    torch.testing.assert_close(
        load_encoder(runs[0] / "stopped")[0].blocks[1].mlp.fc1.weight, teacher.float()
    )
    np.testing.assert_allclose(
        *(np.load(f"{x}.npz")["features"] for x in ("stopped", "whole")), atol=1e-6
    )


@slow
def test_it_starts_from_a_file_or_from_a_copy_of_parts(runs):
    forked.hpc("export", runs[0] / "whole", "--step=4", "--out=first.pt")
    shutil.copytree(runs[0] / "stopped/checkpoints/step-00000004.pt", "copy.pt")
    for name in ("first.pt", "copy.pt"):
        words = [*runs[1], f"model.weights={name}", "train.steps=1", "eval.enabled=false"]
        forked.hpc(*words, f"run.dir=one-{name}")
        forked.hpc(*words, SHARDED, f"run.dir=two-{name}", ranks=2)
        assert_alike(f"two-{name}", f"one-{name}", 1)
        assert losses(f"one-{name}")[0] != pytest.approx(losses(runs[0] / "whole")[0], abs=1e-3)


@slow
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 999)])
def test_a_checkpoint_with_a_part_missing_or_damaged_is_skipped(runs, harm):
    shutil.copytree(runs[0] / "stopped", "run")
    harm("run/checkpoints/step-00000004.pt/part-00002-of-00003.pt")
    assert "step-00000002.pt" not in hpc("clean", "run")
    assert "Going on from step 2" in forked.hpc("train", "run", "eval.enabled=false", ranks=2)
    assert_alike("run", runs[0] / "whole", 6)


@slow
def test_a_disk_that_is_full_for_one_rank_leaves_no_half_checkpoint_and_is_waited_for(runs):
    full = """
import errno
from train.checkpoints import stored
tries = []
def write(path, state, part, write=stored.write):
    tries.append(1)
    if part == 1 and 2 <= len(tries) <= 5:
        raise OSError(errno.ENOSPC, "No space left on device")
    write(path, state, part)
stored.write = write
"""
    words = [*runs[1], SHARDED, "checkpoint.every_steps=2", "eval.enabled=false", "run.dir=run"]
    said = forked.hpc(*words, ranks=2, prelude=full)
    assert said.count("The earlier checkpoints are intact") == 1
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000002.pt", "step-00000006.pt"]  # noqa: PTH208
    assert_alike("run", runs[0] / "whole", 6)


@slow
def test_rows_that_explode_on_one_rank_end_the_run_at_its_last_healthy_step(runs):
    grow = """
from train.learning.learner import Learner
def update(self, lr, update=Learner.update):
    update(self, lr)
    if self.step > 3 and os.environ["RANK"] == "1":
        self._method.encoder.blocks[0].mlp.fc1.weight._local_tensor.data *= 1e200
Learner.update = update
"""
    words = [*runs[1], SHARDED, "checkpoint.every_steps=1", "eval.enabled=false", "run.dir=run"]
    assert "goes on from step 3" in forked.hpc(*words, ranks=2, prelude=grow, expect=1)
    assert RunFolder(Path("run")).saved_steps() == [3]


@slow
def test_in_fp16_an_overflow_in_one_ranks_rows_skips_the_step_on_all(runs):
    overflow = """
from train.distributed.sharded import Sharded
def collect(self, collect=Sharded.collect_gradients):
    collect(self)
    self._held["encoder.norm.weight"].grad *= 1e38 * 1e38 if self.part else 1
Sharded.collect_gradients = collect
"""
    words = [*runs[1], SHARDED, "train.precision=fp16", "train.steps=2", "eval.enabled=false"]
    forked.hpc(*words, "run.dir=run", ranks=2, prelude=overflow)
    saved = checkpoint("run", 2)
    assert (saved["scaler"]["scale"], saved["model"]["centre"].any()) == (2**14, False)


@slow
def test_a_classifier_is_scored_sharded_and_compiled_in_bf16(runs):
    eager = "import functools, torch\n"
    eager += "torch.compile = functools.partial(torch.compile, backend='aot_eager')"
    words = ["train", "simclr.yaml", "train.objective=supervised"]
    words += ["train={steps: 1, batch_size: 8, device: cpu, precision: bf16}", *runs[1][-2:]]
    words += ["log={report: false, trackers: []}", "model.backbone=vit", "model.patch_size=7"]
    words += ["model.vit_width=48", "model.vit_depth=2"]
    forked.hpc(*words, "run.dir=one")
    forked.hpc(*words, SHARDED, "train.compile=true", "run.dir=two", ranks=2, prelude=eager)
    ours, theirs = (
        [x["val_loss"] for x in metrics(run) if "val_loss" in x] for run in ("two", "one")
    )
    assert ours == pytest.approx(theirs, rel=0.02)


@slow
def test_nodes_with_unequal_ranks_are_refused(runs):
    said = forked.hpc(*runs[1], "train.shard=node", ranks=3, nodes=2, expect=2)
    assert "but node0 has 2, node1 has 1" in said


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 9), st.integers(0, 20))
def test_rows_of_parts_are_those_of_the_whole(lengths, start, stop):
    whole = torch.arange(2.0 * sum(lengths)).view(-1, 2)
    joined = Joined(whole.split(lengths))
    assert torch.equal(joined[start:stop], whole[start:stop])
    assert torch.equal(joined * 2, whole * 2)
