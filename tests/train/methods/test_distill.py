"""test_every_method.py has what distillation shares with the other methods."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

from hpc import cli, load_encoder
from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import STOP_AT_FOUR, checkpoint, losses, photo
from train import methods
from train.checkpoints import weights
from train.data.sets import Data
from train.encoders.maps import encode_with_map

SMALL = ["distill.yaml", "data.path=demo", "model.backbone=convnet", "views.size=32"]
SMALL += ["train={batch_size: 8, steps: 6, device: cpu}", "eval.enabled=false"]
SMALL += ["log={report: false, trackers: [], every_steps: 1}"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A ViT with another size, mean and deviation than the student's."""
    run = tmp_path_factory.mktemp("teacher") / "run"
    words = ["views={mean: 0.2, std: 0.7}", "model.vit_depth=1", "optim.warmup_epochs=0"]
    forked.hpc("train", "dinov2.yaml", *SMALL[4:], *words, f"run.dir={run}")
    return run


def built(*words):
    method = methods.build(
        Data.open(recipe.load(SMALL[0], [*SMALL[1:], *words]), scoring=False).recipe
    )
    weights.give_first_weights(method)
    return method


@pytest.mark.parametrize("kind", ["run", "checkpoint", "export"])
def test_the_loss_is_the_distance_to_what_the_teacher_gives_for_its_own_input(kind, teacher):
    assert cli.main(["export", str(teacher), "--out=teacher.pt"]) == 0
    names = {
        "run": teacher,
        "checkpoint": next(teacher.glob("checkpoints/*")),
        "export": "teacher.pt",
    }
    method = built(f"method.teacher={names[kind]}")
    assert not any(x.training for x in method.fixed_teacher.encoder.modules())
    images = [photo(seed, 32, 32) for seed in range(3)]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    views = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(pixels)
    outputs = method(methods.Batch({"main": views[:, None]}, None, torch.zeros(())))

    encoder, preprocess = load_encoder(teacher)
    exec("\n".join(json.loads(Path("teacher.pt.json").read_text())["build"]), of_timm := {})
    of_timm["model"].load_state_dict(encoder.state_dict())
    tokens = of_timm["model"].forward_features(torch.stack([*map(preprocess, images)]))
    last_map = method.encoder[:-2](views)
    expected = 1 - F.cosine_similarity(method.head(last_map.mean((2, 3))), tokens[:, 0])
    torch.testing.assert_close(outputs["class_losses"][:, 0], expected, atol=2e-3, rtol=0)
    predicted = method.patch_head(last_map.flatten(2).mT)
    expected = 1 - F.cosine_similarity(predicted, tokens[:, 1:], dim=2).mean(1)
    torch.testing.assert_close(outputs["patch_losses"][:, 0], expected, atol=2e-3, rtol=0)


def test_a_run_learns_outlives_its_teacher_and_exports_none_of_it(teacher):
    shutil.copytree(teacher, "teacher")
    words = ["train", *SMALL, "method.teacher=teacher", "optim.warmup_epochs=0", "run.dir=run"]
    forked.hpc(*words, prelude=STOP_AT_FOUR, expect=75)
    shutil.rmtree("teacher")
    assert "can't change" in forked.hpc(
        "train", "run", "method.teacher=resnet18", "--force", expect=2
    )
    forked.hpc("train", "run")
    assert losses("run")[-1] < 0.8 * losses("run")[0]
    ours, theirs = (checkpoint(run, 6)["model"] for run in ("run", teacher))
    assert torch.equal(ours["fixed_teacher.encoder.pos_embed"], theirs["teacher.encoder.pos_embed"])
    assert cli.main(["export", "run", "--out=small.pt"]) == 0
    assert {f"encoder.{name}" for name in torch.load("small.pt")} == {
        name for name in ours if name.startswith("encoder.")
    }


def test_a_run_passes_on_its_student_and_never_its_teacher(teacher):
    forked.hpc("train", *SMALL, f"method.teacher={teacher}", "run.dir=run")
    saved = checkpoint("run", 6)["model"]
    found = built(f"method.teacher={teacher}", "model.weights=run")
    for name, weight in found.encoder.named_parameters():
        assert torch.equal(weight, saved[f"encoder.{name}"]), name
    like_the_teacher = recipe.load("dinov2.yaml", ["model.vit_depth=1", "model.weights=run"])
    with pytest.raises(InputError, match=r"model\.backbone"):
        weights.give_first_weights(methods.build(Data.open(like_the_teacher, scoring=False).recipe))


def test_a_teacher_of_other_values_gets_them_on_its_own_scale():
    values = np.random.default_rng(0).integers(0, 4000, (16, 12, 12, 5), np.uint16)
    np.savez("bright.npz", images=values), np.savez("dim.npz", images=values // 2 + 300)
    forked.hpc("train", "simclr.yaml", *SMALL[2:], "data.path=bright.npz", "run.dir=teacher")
    method = built("method.teacher=teacher", "data.path=dim.npz", "views.eval_crop=1")
    _, preprocess = load_encoder("teacher")
    view = type(preprocess)(method.recipe.views)(values[0] // 2 + 300)
    expected = preprocess(values[0] // 2 + 300)
    torch.testing.assert_close(
        method.fixed_teacher.input_for(view[None])[0], expected, atol=1e-4, rtol=0
    )
    with pytest.raises(InputError, match=r"method.teacher: .* takes the bands \[0, 1, 2, 3, 4\]"):
        built("method.teacher=teacher")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["method.teacher=null"], "method.teacher must name"),
        (["method.teacher=simclr.yaml"], "method.teacher: simclr.yaml has no trained weights"),
        (["method.teacher=facebook/dinov2-small"], "Did you mean hf/facebook/dinov2-small"),
        (["method.teacher_size=30"], "method.teacher_size has a size of 30"),
    ],
)
def test_a_mistake_is_named(words, message, teacher):
    with pytest.raises(InputError, match=message):
        built(f"method.teacher={teacher}", *words)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_efficientnet", {}),
        ("test_vit", {"img_size": 64}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 1}),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1), "num_heads": (3, 3)}),
    ],
)
def test_the_map_of_any_encoder_is_what_timm_has_before_its_head(name, options):
    encoder, views = (
        timm.create_model(name, num_classes=0, **options).eval(),
        torch.rand(2, 3, 64, 64),
    )
    found, expected = encode_with_map(encoder, views), encoder.forward_features(views)
    if expected.ndim == 3:
        expected = expected[:, encoder.num_prefix_tokens :].unflatten(1, (4, 4))
    elif expected.shape[1] == encoder.num_features:
        expected = expected.permute(0, 2, 3, 1)
    torch.testing.assert_close(found.map, expected)
    torch.testing.assert_close(found.features, encoder(views))
