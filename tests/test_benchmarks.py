"""The benchmarks are too slow for the tests, but the peers that they time must really train."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import arithmetic, rivals
from hpc.settings import recipe
from pipelines.config import ViewGroup, ViewsConfig
from pipelines.reading.sources import open_source
from pipelines.rendering.views import MEAN, STD
from tests import forked
from tests.driver import photo_folder
from train.data.sets import Data
from train.distributed import world


def peers_train_alike():
    words = ["data.path=photos", "views.size=16", "train.batch_size=8", "train.device=cpu"]
    settings = recipe.load("simclr.yaml", [*words, "train.precision=fp32", "optim.lr=0.01"])
    with world.join(settings, *world.take_place(settings), same={}) as ranks:
        data = Data.open(settings, scoring=False, device=ranks.device)
        views = next(rivals.batches("plain", data, ranks))
        losses = {}
        for rival in ("plain", "lightly"):
            step = rivals.trainer(rival, data, ranks)
            losses[rival] = [float(step(views)) for _ in range(3)]
    assert losses["plain"] == pytest.approx(losses["lightly"], rel=1e-3)
    assert losses["plain"][-1] < losses["plain"][0]


def test_both_peers_learn_from_a_batch_with_the_same_losses(lightly):
    photo_folder("photos", 8)
    forked.call(peers_train_alike)


def test_a_step_of_dinov2_on_vit_l_wastes_no_arithmetic(alone):
    """Its blocks' 302 million weights meet 394 + 3 * 0.7 * 690 tokens, which is 1.11 TFLOP."""
    assert 1.1 < arithmetic.tflop_an_image(64) <= 1.15


@pytest.mark.parametrize("rival", rivals.RIVALS)
def test_each_peer_makes_every_view_with_its_own_settings(rival):
    Path("photos").mkdir()
    Image.new("RGB", (40, 30), (200, 100, 50)).save("photos/plain.png")
    local = ViewGroup(count=1, size=8, crop_area=(0.1, 0.3), solarize_probability=0)
    config = ViewsConfig(
        size=16, color_probability=0, gray_probability=0, solarize_probability=(0, 1),
        groups={"local": local},
    )  # fmt: skip
    views = rivals.Views(rival, open_source(Path("photos").absolute(), "train"), config)[0]
    assert [view.shape for view in views] == [(3, 16, 16), (3, 16, 16), (3, 8, 8)]
    colors = torch.stack([view.mean((1, 2)) for view in views]).numpy() * STD + MEAN
    np.testing.assert_allclose(colors, [(200, 100, 50), (55, 100, 50), (200, 100, 50)], atol=1)
