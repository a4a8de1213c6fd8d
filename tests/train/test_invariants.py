"""What would spoil a run in silence if it broke."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from hpc.state import lifecycle
from hpc.storage.runfolder import RunFolder
from pipelines.rendering import views
from tests import forked
from tests.driver import EXACT, losses, metrics
from tests.pipelines.test_loader import batches, loader
from train.distributed.device import Bound
from train.network import Network

SMALL = ["train", *EXACT, "train.device=cpu", "views.size=8", "run.dir=run"]


def plain_images(folder, colors):
    for name, color in colors.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (9, 9), color).save(Path(folder, name, f"{number}.png"))
    return Path(folder).absolute()


def test_checkpoints_that_are_kept_for_good_outlast_the_pruning():
    plain_images("set", {"red": (200, 0, 0)})
    kept = "checkpoint={every_steps: 1, keep: 1, keep_every_epochs: 2}"
    forked.hpc(*SMALL, "data.path=set", "train.batch_size=2", kept)
    assert RunFolder(Path("run")).saved_steps() == [4, 8, 10]


@pytest.mark.parametrize(
    "change",
    ["run.seed=1", "data.shuffle=blocks", "views.size=9", "model.head_out=9", "optim.lr=9"],
)
def test_a_change_to_any_section_for_learning_is_refused(change):
    folder = RunFolder(Path().absolute())
    folder.checkpoints.mkdir()
    folder.checkpoint(1).touch()
    lifecycle.record_learning(folder, recipe.load("simclr.yaml").learning_settings())
    with pytest.raises(InputError, match=change.partition("=")[0]):
        lifecycle.refuse_changes(folder, recipe.load("simclr.yaml", [change]).learning_settings())


def test_the_seed_decides_the_first_weights():
    def weight(seed):
        settings = recipe.load("simclr.yaml", [f"run.seed={seed}"])
        return next(Network(settings, Bound(device=torch.device("cpu"))).model.parameters())

    assert torch.equal(weight(1), weight(1))
    assert not torch.equal(weight(1), weight(2))


def test_dropout_differs_from_step_to_step():
    """The images are all alike and the rate is next to nothing, so only dropout moves the loss."""
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Dropout(), Linear(192, 9))"
    )
    words = [f"data.path={plain_images('set', {'red': (200, 0, 0)})}", "train.batch_size=4"]
    words += ["views={color_probability: 0, gray_probability: 0}", "optim.lr=1e-30"]
    forked.hpc(*SMALL, *words, "model.backbone=mine:net")
    assert len(set(np.round(losses("run"), 6))) == 10


def test_supervised_views_keep_their_colours():
    red = loader(plain_images("set", {"red": (200, 0, 0)}), "opencv", kind="supervised", size=8)
    pixels = torch.cat(batches(red, range(4), batch_size=4)).permute(0, 2, 3, 1).numpy()
    assert np.abs(pixels * views.STD + views.MEAN - (200, 0, 0)).max() < 0.01


def test_scores_learn_from_the_training_labels_and_never_from_the_validation_ones():
    plain_images("train", {"a": (200, 0, 0), "b": (0, 0, 200)})
    plain_images("val", {"a": (0, 0, 190), "b": (190, 0, 0)})
    words = ["data={path: train, val_path: val}", "eval.enabled=true", "train.batch_size=4"]
    forked.hpc(*SMALL, *words)
    assert (metrics("run")[-1]["knn_top1"], metrics("run")[-1]["linear_top1"]) == (0, 0)
