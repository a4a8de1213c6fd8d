import inspect
import re

import pytest
import torch
import torchvision

from hpc import catalog
from hpc.settings import recipe
from tests import forked
from tests.driver import metrics
from train.methods import build
from train.settings.recipe import TrainingRecipe


@pytest.mark.usefixtures("lightly")
def test_the_imagenet_recipe_builds_torchvisions_encoder_with_lightlys_head_and_views():
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    def shapes(module):
        return [each.shape for each in module.parameters()]

    settings = recipe.load("simclr-imagenet", ["data.path=demo"])
    with torch.device("meta"):
        ours, resnet = build(settings), torchvision.models.resnet50()
    assert shapes(ours.encoder) == shapes(resnet)[:-2]
    assert shapes(ours.head) == shapes(SimCLRProjectionHead(num_layers=3))

    theirs = {k: v.default for k, v in inspect.signature(SimCLRTransform).parameters.items()}
    same = {"size": "input_size", "color_strength": "cj_strength", "color_probability": "cj_prob"}
    same |= {"gray_probability": "random_gray_scale", "blur_probability": "gaussian_blur"}
    same |= {"flip_probability": "hf_prob"}
    assert [getattr(settings.views, key) for key in same] == [theirs[key] for key in same.values()]
    assert settings.views.crop_area == (0.1, 1)  # Google's sampler rejects lightly's smallest.


@pytest.mark.parametrize(("name", "per_256"), [("simclr-imagenet", 0.3), ("simclr-cifar10", 1.0)])
def test_a_reference_recipe_warms_up_to_the_papers_rate_over_ten_epochs(name, per_256):
    """The run is real, with the recipe's own batch and optimiser on a tiny model and views."""
    size = recipe.load(name, ["data.path=demo"]).train.batch_size
    warmup_steps = 10 * (5000 // size)  # The demo set has 5,000 images.
    words = ["data.path=demo", "model={backbone: convnet, small_stem: false, head_width: 8}"]
    words += ["model.widths=4", "model.strides=8", "views.size=8", "train.steps=2"]
    words += ["eval.enabled=false", "log={every_steps: 1, report: false}", "train.device=cpu"]
    forked.hpc("train", name, *words, "run.dir=run")
    first, second = (line["lr"] for line in metrics("run"))
    assert (second - first) * warmup_steps == pytest.approx(per_256 * size / 256)


@pytest.mark.parametrize("file", sorted(catalog.BUNDLED_RECIPES.iterdir()), ids=lambda f: f.name)
def test_a_bundled_recipe_loads_and_leaves_the_sites_keys_alone(file):
    needed = re.findall(r"(?m)^  (\w+): \?\?\?", file.read_text())
    needed += ["path"] * bool(re.search("extends: (simclr-imagenet|adapt)", file.read_text()))
    given = [f"{'model' if key == 'weights' else 'data'}.{key}=x" for key in needed]
    loaded, default = recipe.load(file.name, given), TrainingRecipe()
    assert (loaded.cluster, loaded.container) == (default.cluster, default.container)
