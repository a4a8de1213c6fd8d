from pathlib import Path

import pytest
import scipy.stats
import torch
import torchvision
from torch import nn

from pipelines.plan import image_keys
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, assert_same_losses, losses
from train.encoders import dropout, vit


def dice_for(images):
    dice = dropout.Dice()
    dice.start(torch.from_numpy(image_keys(0, 0, slice(0, images))))
    return dice


def test_the_numbers_are_uniform_and_unrelated_across_images_places_and_calls():
    dice = dice_for(300)
    first, second = dice.uniforms(300), dice.uniforms(300)
    assert scipy.stats.kstest(first.flatten(), "uniform").pvalue > 0.01
    for pair in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert torch.stack(pair).flatten(1).corrcoef()[0, 1].abs() < 0.012


def timms_drop_path(rate):
    return pytest.importorskip("timm").layers.DropPath(rate)


@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout,
        nn.Dropout2d,
        vit.DropPath,
        timms_drop_path,
        lambda rate: torchvision.ops.StochasticDepth(rate, "row"),
    ],
)
def test_a_layer_drops_what_the_original_drops(make):
    def described(layer):
        ones = torch.ones(2000, 4, 3, 3)
        y = layer(ones.flatten(2) if make is vit.DropPath else ones)
        varies = [bool((y != y.narrow(axis, 0, 1)).any()) for axis in range(y.ndim)]
        return y.unique().tolist(), varies, pytest.approx((y == 0).float().mean().item(), abs=0.04)

    model = nn.Sequential(make(0.2))
    dropout.draw_per_image(model, dice_for(1000))
    assert isinstance(model[0], dropout.PerImage)
    ours, theirs = described(model), described(make(0.2))
    assert (ours[:2], ours[2].expected) == (theirs[:2], theirs[2])
    assert model.eval()(torch.ones(4, 4, 3, 3)).all()


NARROW = """
from torchvision.models import efficientnet
efficientnet._efficientnet_conf = lambda name, make=efficientnet._efficientnet_conf, **more: (
    make(name, **more | {"width_mult": 0.1})
)
"""
"""In fp64, torch computes a depthwise convolution one channel at a time."""


def test_efficientnet_trains_alike_on_one_rank_and_on_two():
    words = ["train", *EXACT, "model.backbone=efficientnet_b0", "views.size=32", "train.steps=2"]
    for ranks in (1, 2):
        more = ["train.batch_size=8", "train.device=cpu", f"run.dir={ranks}"]
        assert "warning" not in forked.hpc(*words, *more, ranks=ranks, prelude=NARROW)
    assert losses("2") == pytest.approx(losses("1"), rel=0, abs=1e-8)


def test_dropout_and_noise_as_functions_train_alike_on_one_rank_and_on_two():
    Path("mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        x = x.flatten(1) * torch.rand(len(x), 1) + torch.randn_like(x.flatten(1))\n"
        "        return super().forward(torch.nn.functional.dropout(x, 0.3, self.training))\n"
        "def net(): return Net(192, 9)"
    )
    words = ["train", *EXACT, "model.backbone=mine:net", "views.size=8", "run.code=mine.py"]
    for ranks in (1, 2):
        forked.hpc(*words, "train.device=cpu", f"run.dir={ranks}", ranks=ranks)
    assert_same_losses("2", "1")


def test_those_functions_keep_their_distributions():
    with dropout.PerImageFunctions(dice_for(300)):
        normal, kept = torch.randn(600, 50), nn.functional.dropout(torch.ones(600, 50), 0.2)
    assert scipy.stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    assert (kept.unique().tolist(), kept.mean().item()) == ([0, 1.25], pytest.approx(1, abs=0.01))


def test_a_run_from_before_dropout_was_per_image_goes_on_with_torchs():
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Dropout(), Linear(192, 9))"
    )
    words = ["train", *EXACT, "model.backbone=mine:net", "views.size=8", "run.code=mine.py"]
    words += ["train.device=cpu"]
    as_then = "from train.encoders import dropout\ndropout.draw_per_image = lambda *_: None\n"
    as_then += "import contextlib\ndropout.PerImageFunctions = contextlib.nullcontext\n"
    forked.hpc(*words, "run.dir=unbroken", prelude=as_then)
    forked.hpc(*words, "run.dir=run", prelude=as_then + STOP_AT_FOUR, expect=75)
    state = torch.load(file := "run/checkpoints/step-00000004.pt")
    del state["dropout_per_image"], state["functions_per_image"]
    torch.save(state, file)
    forked.hpc(*words, "run.dir=run")
    assert_same_losses("run", "unbroken")
