"""The benchmarks are too slow for the tests, but the peers that they time must really train."""

import pytest

from benchmarks import arithmetic, rivals
from hpc.settings import recipe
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
