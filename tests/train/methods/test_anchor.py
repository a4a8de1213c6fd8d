"""`train.anchor` and `train.last_blocks`. test_every_method.py runs them on several ranks."""

import pytest
import torch
import torch.nn.functional as F

from hpc.settings import recipe
from tests.driver import ROOT, checkpoint
from train import methods
from train.checkpoints import weights
from train.data.sets import Data


def test_the_anchor_adds_the_distance_from_the_first_weights_features(alone):
    run = ROOT / "tests/kept/version-1/run"
    words = [f"model.weights={run}", "train={anchor: 3, batch_size: 4}", "data.path=demo"]
    settings = Data.open(recipe.load(str(run), [*words, "run.dir=new"]), scoring=False).recipe
    method, views = methods.build(settings), torch.randn(4, 2, *settings.views.shape)
    weights.give_first_weights(method)
    first = methods.build(settings).eval()
    own = {x: w for x, w in checkpoint(run, 4)["model"].items() if x.startswith("encoder.")}
    first.load_state_dict(own, strict=False)
    outputs = method(methods.Batch({"main": views}, None, torch.zeros(())))
    step = methods.Step(number=0, total=1, epoch=0, lr=0, peak_lr=1, batch_size=4, seed=0)
    cosines = F.cosine_similarity(
        outputs["features"].flatten(0, 1), first.encoder(views.flatten(0, 1))
    )
    added = (
        method.whole_loss(outputs, None, step)["loss"] - method.loss(outputs, None, step)["loss"]
    )
    torch.testing.assert_close(added, 3 * (1 - cosines.mean()))
    assert added > 0.01


@pytest.mark.parametrize(
    ("backbone", "trained"),
    [
        ("resnet18", {"layer3.1", "layer4.0", "layer4.1"}),
        ("vit", {"blocks.9", "blocks.10", "blocks.11", "norm.weight", "norm.bias"}),
    ],
)
def test_only_the_last_blocks_and_what_follows_them_are_trained(backbone, trained):
    words = [f"model.backbone={backbone}", "train.last_blocks=3", "views.size=32"]
    parameters = methods.build(recipe.load("simclr.yaml", words)).encoder.named_parameters()
    assert {".".join(name.split(".")[:2]) for name, x in parameters if x.requires_grad} == trained
