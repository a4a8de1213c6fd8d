"""A run keeps the user's code that it was trained with."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import hpc as package
from tests import forked
from tests.driver import EXACT, hpc, losses, run

OWN = [*EXACT, "train.steps=2", "train.device=cpu", "model.backbone=mine:net", "views.size=8"]
OWN += ["run.code=[mine.py, layers.py]"]


def train(activation):
    Path("layers.py").write_text(f"from torch.nn import {activation} as Last")
    Path("mine.py").write_text(
        "import layers\nfrom torch.nn import *\n"
        "def net(): return Sequential(Flatten(), Linear(192, 9), layers.Last())"
    )
    forked.hpc("train", *OWN, f"run.dir={activation}")


@pytest.mark.slow
def test_each_run_is_loaded_with_its_own_copy(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    train("ReLU")
    train("Tanh")
    last_layers = [type(package.load_encoder(name)[0][-1]) for name in ("ReLU", "Tanh", "ReLU")]
    assert last_layers == [torch.nn.ReLU, torch.nn.Tanh, torch.nn.ReLU]


@pytest.mark.slow
def test_a_copy_of_a_run_goes_on_without_the_original_files():
    train("ReLU")
    shutil.copytree("ReLU", "elsewhere/copy")
    for name in ("mine.py", "layers.py"):
        Path(name).unlink()
    more = ["train.steps=3", "cluster.launcher=local", "cluster.tasks_per_node=1", "--force"]
    output = run(["env", "--chdir=elsewhere", sys.executable, "-m", "hpc.submit", "copy", *more])
    assert "the run keeps its own copy" in output
    assert len(losses("elsewhere/copy")) == 3
    hpc("export", "elsewhere/copy", "--out=x.pt")


def test_a_users_own_train_module_does_not_hide_ours(exact_run):
    Path("train.py").write_text("theirs = 1")
    code = f"import train, hpc; hpc.load_encoder({str(exact_run)!r}); import train; train.theirs"
    run([sys.executable, "-c", code])
