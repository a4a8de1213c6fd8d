import math
import re

import numpy as np
import pytest
import torch
import torchvision

from hpc import catalog
from hpc.errors import InputError, Problem
from hpc.settings import recipe
from pipelines.config import ViewsConfig
from train import torchvision_names
from train.config import OptimConfig
from train.distributed import bandwidth
from train.encoders.models import Model
from train.evaluation import health
from train.learning import optim, out_of_memory
from train.monitoring import stragglers
from train.recipe import TrainingRecipe


def test_lars_follows_the_formula_written_out():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)).double()
    torch.nn.init.zeros_(model[1].weight)
    lars = optim.make_optimizer(OptimConfig(name="lars", weight_decay=0.01), model)
    weights = [parameter.detach().numpy().copy() for parameter in model.parameters()]
    velocities = [np.zeros_like(weight) for weight in weights]
    for lr in (0.5, 0.3, 0.1):
        for parameter, w, v in zip(model.parameters(), weights, velocities, strict=True):
            parameter.grad = torch.randn_like(parameter)
            g, trust = parameter.grad.numpy().copy(), 1.0
            if w.ndim > 1:
                g += 0.01 * w
                trust = 0.001 * np.linalg.norm(w) / np.linalg.norm(g) if w.any() else 1.0
            v[...] = 0.9 * v + lr * trust * g
            w -= v
        for group in lars.param_groups:
            group["lr"] = lr
        lars.step()
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        np.testing.assert_allclose(parameter.detach(), weight, rtol=1e-12)


def test_the_rate_warms_up_and_then_follows_torchs_cosine():
    ours = [optim.learning_rate(step, peak=2, warmup_steps=4, total_steps=20) for step in range(20)]
    sgd = torch.optim.SGD([torch.zeros(1)], lr=2)
    cosine, theirs = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 16), []
    for _ in range(16):
        theirs += cosine.get_last_lr()
        sgd.step()
        cosine.step()
    assert ours == pytest.approx([0.5, 1, 1.5, 2, *theirs])


def test_both_published_scalings_give_4_8_at_batch_4096():
    assert OptimConfig(lr=0.3, lr_scaling="linear").peak_lr(4096) == pytest.approx(4.8)
    assert OptimConfig(lr=0.075, lr_scaling="sqrt").peak_lr(4096) == pytest.approx(4.8)


def model_of(*overrides):
    return Model(recipe.load("simclr.yaml", overrides))


def test_the_small_stem_keeps_the_resolution():
    encoder = model_of("model.backbone=resnet18", "model.small_stem=true").encoder
    assert encoder.maxpool(encoder.conv1(torch.zeros(1, 3, 32, 32))).shape == (1, 64, 32, 32)


def test_the_foveated_model_has_the_published_shape():
    model = Model(recipe.load("foveated-coco.yaml", ["data.path=demo"]))
    assert (model.encoder.conv1.in_channels, model.width) == (15, 8192)
    assert [tuple(each.shape) for each in model.head.parameters()] == [
        (1024, 8192),
        (1024,),
        (128, 1024),
        (128,),
    ]


def test_our_list_of_torchvisions_classifiers_is_torchvisions():
    assert sorted(torchvision_names.NAMES) == torchvision.models.list_models(torchvision.models)


@pytest.mark.parametrize(
    ("backbone", "width"),
    [
        ("squeezenet1_1", 512),
        ("mobilenet_v3_small", 1024),
        ("googlenet", 1024),
        ("timm/test_vit", 64),
    ],
)
def test_any_classifier_loses_its_last_layer(backbone, width):
    assert model_of(f"model.backbone={backbone}", "views.size=64").width == width


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("vit_b_32", "views.size is 28"),
        ("alexnet", "can't take views"),
        ("timm/nothing", "timm says"),
        ("no.such:net", "can't be imported"),
        ("builtins:dict", "must return a torch.nn.Module"),
    ],
)
def test_a_backbone_that_cannot_work_is_told_in_words(backbone, message):
    with pytest.raises(InputError, match=message):
        model_of(f"model.backbone={backbone}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("simclr-imagenet", ("resnet50", 4096, 0.1, "lars", 4.8, 10, 1e-6, 224, 1.0, 0.5)),
        ("simclr-cifar10", ("resnet18", 512, 0.5, "lars", 2.0, 10, 1e-4, 32, 0.5, 0.0)),
    ],
)
def test_the_reference_recipes_have_the_published_settings(name, expected):
    r = recipe.load(name, ["data.path=demo"])
    peak = round(r.optim.peak_lr(r.train.batch_size), 6)
    found = (r.model.backbone, r.train.batch_size, r.train.temperature, r.optim.name, peak)
    found += (r.optim.warmup_epochs, r.optim.weight_decay)
    assert (*found, r.views.size, r.views.color_strength, r.views.blur_probability) == expected


@pytest.mark.parametrize("file", sorted(catalog.BUNDLED_RECIPES.iterdir()), ids=lambda f: f.name)
def test_a_bundled_recipe_loads_and_leaves_the_sites_keys_alone(file):
    needed = re.findall(r"(?m)^  (\w+): \?\?\?", file.read_text())
    given = [f"{'model' if key == 'weights' else 'data'}.{key}=x" for key in needed]
    loaded, default = recipe.load(file.name, given), TrainingRecipe()
    assert (loaded.cluster, loaded.container) == (default.cluster, default.container)


def test_collapse_is_told_by_rank_or_by_chance_but_not_at_the_start():
    well = {"step": 500, "contrastive_top1": 0.3, "contrastive_top5": 0.6, "effective_rank": 20}
    assert health.collapse(well, 128, 1000) is None
    assert "rank is 1.1" in health.collapse(well | {"effective_rank": 1.1}, 128, 1000)
    assert "chance" in health.collapse(well | {"contrastive_top5": 0.015}, 128, 1000)
    assert health.collapse(well | {"contrastive_top5": 0.015}, 128, 100_000) is None


def test_the_memory_estimate_counts_what_the_layers_keep():
    model = model_of("model.head_layers=1", "model.head_out=8")
    maps = 16 * 16 * 16 + 32 * 8 * 8 + 64 * 8 * 8 + 64 * 4 * 4  # before and after each batch norm
    assert (
        out_of_memory.activations_per_view(model, ViewsConfig(size=32))
        == 3 * 32 * 32 + 2 * maps + 64 + 8
    )


def test_a_batch_that_does_not_fit_gets_a_number_of_gpus():
    settings = recipe.load(
        "simclr.yaml", ["model.backbone=resnet18", "views.size=224", "train.batch_size=4096"]
    )
    bytes_per_image = 2 * 2 * out_of_memory.activations_per_view(Model(settings), settings.views)
    with (
        pytest.raises(Problem) as told,
        out_of_memory.explained(settings, torch.bfloat16, 2, 16 * 2**30),
    ):
        raise torch.OutOfMemoryError
    needed = int(str(told.value).split("it needs ")[1].split()[0])
    least = math.ceil(4096 * bytes_per_image / (16 * 2**30))
    assert 2 < least <= needed <= 1.5 * least


def test_only_a_rank_that_stands_out_is_slow():
    assert stragglers.slow_ranks([0.4, 0.45, 0.9, 0.4], step_s=1) == {2}
    assert stragglers.slow_ranks([0.8, 0.9, 0.8, 0.85], step_s=1) == set()


def test_tuning_keeps_the_best_of_each_kind_that_clearly_wins():
    default, eth, ib, two, four, eight = bandwidth.candidates({"ib0", "eth0"}, nccl_on_tcp=True)
    trials = [(default, 1.0), (eth, 1.05), (ib, 9.0), (two, 1.5), (four, 2.0), (eight, None)]
    assert bandwidth.best(trials) == ib | four
    assert bandwidth.best(trials[:2]) == {}
