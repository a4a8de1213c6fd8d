import math

import numpy as np
import pytest
import torch
import torchvision
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hpc import recipe
from hpc.errors import InputError, Problem
from pipelines.sources import open_source
from tests.driver import photo_folder
from train import bandwidth, memory, optim, probes, stragglers
from train.config import ModelConfig, OptimConfig
from train.data import Data
from train.models import Model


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


def test_torchvision_loads_the_encoder():
    model, plain = (
        Model(ModelConfig(backbone="resnet18")).eval(),
        torchvision.models.resnet18().eval(),
    )
    plain.fc = torch.nn.Identity()
    plain.load_state_dict(model.encoder.state_dict())
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(plain(images), model.encoder(images))
    assert model(images).shape == (2, 128)


def test_the_small_stem_keeps_the_resolution():
    encoder = Model(ModelConfig(backbone="resnet18", small_stem=True)).encoder
    assert encoder.maxpool(encoder.conv1(torch.zeros(1, 3, 32, 32))).shape == (1, 64, 32, 32)


@pytest.mark.parametrize(
    ("probe", "reference"),
    [
        (
            probes.knn,
            KNeighborsClassifier(200, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1)),
        ),
        (
            probes.linear,
            make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=999)),
        ),
    ],
)
def test_the_probes_predict_what_scikit_learn_does(probe, reference):
    source = open_source("demo", "val")
    pixels = (
        np.stack([source.read(index).data[3::4, 3::4, 0].ravel() for index in range(1000)]) + 1.0
    )
    bank, labels, queries = pixels[:700], source.labels[:700], pixels[700:]
    ours = probe(torch.tensor(bank), torch.tensor(labels), torch.tensor(queries))
    assert np.mean(ours.numpy() == reference.fit(bank, labels).predict(queries)) >= 0.99


def test_class_numbers_agree_when_validation_lacks_a_class():
    photo_folder("train", 6, ["ant", "bee", "cat"])
    photo_folder("val", 2, ["bee", "cat"])
    settings = recipe.load("simclr.yaml", ["data.path=train", "data.val_path=val"])
    assert list(Data.open(settings, scoring=True).val_labels()) == [1, 2]
    photo_folder("val", 1, ["dog"])
    with pytest.raises(InputError, match="lacks: dog"):
        Data.open(settings, scoring=True)


def test_the_memory_estimate_counts_what_the_layers_keep():
    model = Model(ModelConfig(backbone="convnet", head_layers=1, head_out=8))
    maps = 16 * 16 * 16 + 32 * 8 * 8 + 64 * 8 * 8 + 64 * 4 * 4  # before and after each batch norm
    assert memory.activations_per_view(model, 32) == 3 * 32 * 32 + 2 * maps + 64 + 8


def test_a_batch_that_does_not_fit_gets_a_number_of_gpus():
    settings = recipe.load(
        "simclr.yaml", ["model.backbone=resnet18", "views.size=224", "train.batch_size=4096"]
    )
    bytes_per_image = 2 * 2 * memory.activations_per_view(Model(settings.model), 224)
    with pytest.raises(Problem) as told, memory.explained(settings, torch.bfloat16, 2, 16 * 2**30):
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
