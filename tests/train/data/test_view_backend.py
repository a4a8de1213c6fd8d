"""Which backend a run gets, and that it keeps it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hpc.errors import InputError
from pipelines.rendering.backends import choose_backend
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, losses, photo_folder

ON_CPUS = ["train", *EXACT, "train.device=cpu", "run.dir=run"]


def test_auto_is_dali_on_a_gpu_and_opencv_elsewhere(monkeypatch):
    gpu = torch.device("cuda:0")
    assert (choose_backend("auto", gpu), choose_backend("auto")) == ("dali", "opencv")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_backend("auto", gpu) == "opencv"
    with pytest.raises(InputError, match=r"nvidia-dali-cuda120, or pass data\.backend=opencv"):
        choose_backend("dali", gpu)


def test_a_slower_backend_is_never_taken_in_silence():
    absent = "import sys; sys.modules['cv2'] = None"
    output = forked.hpc(*ON_CPUS, "train.steps=1", prelude=absent)
    assert "warning: opencv-python-headless is not installed, so dali renders" in output


def test_a_run_keeps_its_backend_unless_it_is_given_another():
    forked.hpc(*ON_CPUS, "data.backend=torchvision", "run.dir=unbroken")
    forked.hpc(*ON_CPUS, "data.backend=torchvision", prelude=STOP_AT_FOUR, expect=75)
    shutil.copytree("run", "changed")
    assert "The run keeps torchvision" in forked.hpc(*ON_CPUS)
    assert losses("run") == losses("unbroken")

    output = forked.hpc(*ON_CPUS, "data.backend=opencv", "run.dir=changed")
    assert "warning: the run has used torchvision so far" in output
    assert json.loads(Path("changed/data/backend.json").read_text())["backend"] == "opencv"


@pytest.mark.parametrize("backend", ["dali", "opencv"])
def test_one_rank_and_three_agree_on_photos(backend):
    words = [*ON_CPUS, f"data.path={photo_folder('photos', 30)}", "train.batch_size=11"]
    words += [f"data.backend={backend}", "views.blur_probability=0.5"]
    forked.hpc(*words, "run.dir=one")
    assert f"views by {backend}" in forked.hpc(*words, ranks=3)
    assert_same_losses("run", "one")
