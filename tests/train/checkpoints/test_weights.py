"""Weights on their way into a run and out of it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional as F

import hpc as package
from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import EXACT, clothes_folder, metrics, photo, photo_folder
from train.checkpoints import export, weights
from train.methods import build

ON_CPUS = [*EXACT, "train.device=cpu"]


def test_plain_torchvision_loads_the_export_and_gives_the_features_of_embed():
    photo_folder("photos", 9, ["ant", "bee"])
    words = [
        "data.path=photos",
        "model.backbone=resnet18",
        "views.size=32",
        "views.eval_crop=0.875",
    ]
    forked.hpc(
        "train",
        *ON_CPUS,
        *words,
        "train.precision=fp32",
        "train.batch_size=8",
        "train.steps=3",
        "run.dir=run",
    )
    forked.hpc("export", "run", "--out=encoder.pt")
    Path("photos/bee/empty.jpg").touch()
    output = forked.hpc(
        "embed", "run", "photos", "eval.batch_size=4", "--out=features.npz", ranks=2
    )
    assert "empty.jpg is bad" in output
    embedded = np.load("features.npz")
    images = [Image.open(name) for name in embedded["names"]]
    assert [embedded["classes"][label] for label in embedded["labels"]] == ["ant"] * 5 + ["bee"] * 4

    plain = torchvision.models.resnet18()
    plain.fc = torch.nn.Identity()
    plain.load_state_dict(torch.load("encoder.pt", weights_only=True))
    how = json.loads(Path("encoder.pt.json").read_text())["preprocessing"]

    def prepared(image):
        crop = F.center_crop(image, round(min(image.size) * how["center_crop"]))
        crop = F.resize(crop, [how["size"]] * 2, F.InterpolationMode(how["interpolation"]))
        return F.normalize(F.to_tensor(crop), how["mean"], how["std"])

    def assert_gives(expected, model, prepare, tolerance):
        features = model(torch.stack([prepare(image) for image in images])).detach().numpy()
        difference = np.linalg.norm(features - expected["features"], axis=1)
        assert (difference / np.linalg.norm(features, axis=1)).max() < tolerance

    assert_gives(embedded, plain.eval(), prepared, 0.01)  # DALI's pixels are not quite PIL's.
    forked.hpc("embed", "run", "photos", "data.backend=torchvision", "--out=by-pil.npz")
    assert_gives(np.load("by-pil.npz"), plain, package.load_encoder("run")[1], 1e-5)
    assert_gives(np.load("by-pil.npz"), *package.load_encoder("run"), 1e-5)


def test_preprocessing_scales_a_16_bit_image(exact_run):
    _, preprocess = package.load_encoder(exact_run)
    bright = np.asarray(photo(0, 30, 30).convert("L"))
    for gray in (bright, bright // 8):  # A dim image is not stretched to its own range.
        deep, plain = Image.fromarray(gray.astype(np.uint16) * 257), Image.fromarray(gray)
        assert torch.equal(preprocess(deep), preprocess(plain))


def test_features_that_cannot_fit_are_refused_before_the_work(exact_run):
    small = "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(total=9)"
    output = forked.hpc("embed", exact_run, "demo", "--out=x.npz", prelude=small, expect=2)
    assert "the features of 5,000 images need" in output


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.pool=false"],
        ["model.backbone=resnet18", "model.small_stem=true", "train.objective=supervised"],
        ["model.backbone=timm/test_resnet", "train.objective=supervised"],
        ["model.backbone=squeezenet1_1"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_the_lines_beside_an_export_build_the_model_and_it_can_start_another_run(overrides):
    settings = recipe.load("simclr.yaml", overrides)
    ours, images = build(settings, ["a", "b"]).eval(), torch.randn(2, 3, 28, 28)
    classifier = settings.train.supervised
    beside = export.write(Path("out.safetensors"), settings, ours, 0, classifier=classifier)
    built = {}
    exec("\n".join(json.loads(beside.read_text())["build"]), built)
    built["model"].load_state_dict(safetensors.torch.load_file("out.safetensors"))
    features = ours.encoder(images)
    outputs = ours.head(features)
    torch.testing.assert_close(built["model"].eval()(images), outputs if classifier else features)

    again = recipe.load("simclr.yaml", [*overrides, "model.weights=out.safetensors"])
    other = build(again, ["c"]).eval()
    weights.load_into(other, weights.read(again.model))
    torch.testing.assert_close(other.encoder(images), features)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: torchvision.models.resnet34().state_dict(), "they also have layer1.2"),
        (lambda: {"conv1.weight": torch.zeros(1)}, "they lack bn1.weight"),
        (lambda: torch.nn.Linear(1, 1), "holds more than tensors"),
    ],
)
def test_weights_that_do_not_fit_or_could_run_code_are_refused(content, message):
    torch.save(content(), "weights.pt")
    settings = recipe.load("simclr.yaml", ["model.backbone=resnet18", "model.weights=weights.pt"])
    with pytest.raises(InputError, match=message):
        weights.load_into(build(settings), weights.read(settings.model))


@pytest.mark.slow
def test_fine_tuning_published_weights_beats_the_same_run_from_scratch():
    words = [
        "train",
        "finetune-cifar10.yaml",
        "model.backbone=timm/resnet18.a1_in1k",
        "data.path=demo",
        f"data.val_path={clothes_folder('val', 300)}",
    ]
    words += ["views.size=64", "train.batch_size=32", "train.steps=30", "train.device=cpu"]
    words += [
        "optim={name: adamw, nesterov: false, lr: 0.001, lr_scaling: none, warmup_epochs: 0}",
        "log.report=false",
        "eval.bank_size=100",
    ]
    try:
        weights.read(recipe.load(words[1], words[2:]).model)
    except InputError as error:
        pytest.fail(str(error)) if os.environ.get("CI") else pytest.skip(str(error))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": "nowhere"}
    forked.hpc(*words, "run.dir=tuned", env=offline)
    forked.hpc(*words, "model.weights=", "run.dir=scratch", env=offline)
    assert metrics("tuned")[-1]["top1"] > metrics("scratch")[-1]["top1"] + 0.05
