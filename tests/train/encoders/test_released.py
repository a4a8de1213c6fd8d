"""Released models, from their hub through a run and back to their own library."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hpc as package
from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import clothes_folder, hpc
from train import methods
from train.checkpoints import export, trial, weights
from train.data.sets import Data
from train.encoders import released
from train.encoders.libraries import adapter_for

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "nowhere"}
SHORT = ["train.steps=2", "train.batch_size=4", "train.device=cpu", "eval.enabled=false"]
SHORT += ["log={report: false, trackers: []}"]


def fetched(name):
    try:
        return released.fetch(name, adapter_for(name))
    except InputError as error:
        pytest.fail(str(error)) if os.environ.get("CI") else pytest.skip(str(error))


def test_dinov2_starts_with_the_features_that_transformers_gives_at_another_size():
    theirs = transformers.AutoModel.from_pretrained(fetched("hf/facebook/dinov2-small"))
    settings = recipe.load("adapt.yaml", ["data.path=demo", "views.size=112"])
    weights.load_into(method := methods.build(settings), weights.read(settings.model))
    views = torch.randn(2, 3, 112, 112)
    with torch.no_grad():
        ours, expected = method.eval().encoder(views), theirs(views).pooler_output
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.long
def test_an_adapted_dinov2_loads_in_transformers_with_the_features_of_embed():
    folder = fetched("hf/facebook/dinov2-small")
    clothes_folder("photos", 8)
    words = ["adapt.yaml", "data.path=photos", "views.size=56"]
    words += [*SHORT, "optim.warmup_epochs=0", "cluster.launcher=local", "cluster.tasks_per_node=1"]
    hpc("submit", *words, "run.dir=run", env=OFFLINE)
    # The run folder has all that these need.
    without = OFFLINE | {"SIMCLR_HPC_CACHE": str(Path("empty").absolute())}
    forked.hpc("export", "run", "--out=adapted", env=without)
    forked.hpc("embed", "run", "photos", "--out=features.npz", env=without)

    embedded, model = np.load("features.npz"), transformers.AutoModel.from_pretrained("adapted")
    processor = transformers.AutoImageProcessor.from_pretrained("adapted")
    images = [Image.open(name).convert("RGB") for name in embedded["names"]]
    preprocess = package.load_encoder("run")[1]
    with torch.no_grad():
        by_ours = model(torch.stack([preprocess(image) for image in images])).pooler_output
        by_theirs = model(**processor(images, return_tensors="pt")).pooler_output
    expected = torch.from_numpy(embedded["features"])
    assert torch.cosine_similarity(by_ours, expected).min() > 0.9995
    assert torch.cosine_similarity(by_theirs, expected).min() > 0.97
    name = "encoder.layer.11.mlp.fc2.weight"
    first = transformers.AutoModel.from_pretrained(folder).get_parameter(name)
    assert 0 < (model.get_parameter(name) - first).abs().max() < 0.01


@pytest.mark.parametrize(
    "config",
    [
        transformers.ViTConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=7, image_size=28
        ),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
    ],
    ids=["vit", "resnet"],
)
def test_a_classifiers_folder_brings_its_statistics_and_its_export_builds(config):
    classifier = transformers.AutoModelForImageClassification.from_config(config).eval()
    classifier.save_pretrained("given")
    statistics = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.1, 0.2, 0.3]}
    Path("given/preprocessor_config.json").write_text(json.dumps(statistics))
    words = ["model.backbone=hf/any/name", "model.weights=given", "views.mean=0.25"]
    settings = Data.open(recipe.load("simclr.yaml", words), scoring=False).recipe
    weights.load_into(method := methods.build(settings).eval(), weights.read(settings.model))
    views, last_layer = torch.randn(2, 3, 28, 28), classifier.classifier
    torch.testing.assert_close(last_layer(method.encoder(views)), classifier(views).logits)

    about, built = json.loads(export.write(Path("out.pt"), settings, method, 0).read_text()), {}
    assert [about["preprocessing"][key] for key in ("mean", "std")] == [[0.25] * 3, [0.1, 0.2, 0.3]]
    exec("\n".join(about["build"]), built)
    built["model"].load_state_dict(torch.load("out.pt"))


def test_a_tagged_timm_name_means_its_weights_and_statistics_but_not_for_an_older_run():
    def mean(*words):
        return Data.open(recipe.load("simclr.yaml", words), scoring=False).recipe.views.pixels.mean

    tagged = "model.backbone=timm/vit_tiny_patch16_224.augreg_in21k"
    assert (mean(tagged), mean("model.backbone=timm/vit_tiny_patch16_224")) == ((0.5,) * 3, ())
    Path("old/checkpoints").mkdir(parents=True)
    Path("old/checkpoints/step-00000001.pt").touch()
    assert mean(tagged, "run.dir=old") == mean(tagged, "model.weights=old") == ()
    fetched("timm/resnet18.a1_in1k")
    words = ["train", "simclr.yaml", "model.backbone=timm/resnet18.a1_in1k", *SHORT]
    assert "Starting from the weights timm/resnet18.a1_in1k" in forked.hpc(*words, env=OFFLINE)
    assert "Starting from" not in forked.hpc(*words, "model.weights=null", env=OFFLINE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.backbone=resnet50 model.weights=timm/resnet18.a1_in1k", "don't fit the model"),
        ("model.backbone=timm/vit_smal_patch16_224", "Did you mean vit_small_patch16_224"),
        ("model.backbone=facebook/dinov2-small", "Did you mean hf/facebook/dinov2-small"),
        ("model.weights=facebook/dinov2-small", "Did you mean hf/facebook/dinov2-small"),
        ("model.weights=hf/facebook/dinov2-small", "Set model.backbone to that"),
        ("model.backbone=hf/facebook/dinov2-small views.size=32", "patches of 14 pixels"),
        ("model.backbone=hf/no/such-model", "could not be fetched"),
    ],
)
def test_a_wrong_name_or_a_mismatch_is_found_before_the_queue(words, message):
    fetched("timm/resnet18.a1_in1k"), fetched("hf/facebook/dinov2-small")
    command = ["submit", "simclr.yaml", *words.split(), "--dry-run"]
    assert message in forked.hpc(*command, env=OFFLINE, expect=2)


def test_a_package_that_only_the_image_has_is_left_to_the_job():
    Path("mine.py").write_text("import only_in_the_image")
    words = ["model.backbone=mine:net", "run.code=mine.py"]
    trial.build(recipe.load("simclr.yaml", [*words, "container.image=x.sif"]))
    with pytest.raises(InputError, match="only_in_the_image"):
        trial.build(recipe.load("simclr.yaml", words))
