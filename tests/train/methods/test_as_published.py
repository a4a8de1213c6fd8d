"""What surrounds the losses: the scored network, the first weights, the rates and the clipping."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from hpc import load_encoder
from hpc.errors import InputError
from hpc.settings import recipe
from tests import forked
from tests.driver import photo_folder
from train import methods
from train.checkpoints import export, weights
from train.distributed.device import Bound
from train.distributed.parallel import Replicated
from train.learning import optim
from train.learning.schedule import Schedule
from train.learning.updater import Updater
from train.methods import Step
from train.network import Network

STEP = Step(number=0, total=9, epoch=9, lr=1, peak_lr=1, batch_size=2, seed=0)


def built(name, *words):
    torch.manual_seed(0)
    return methods.build(recipe.load(name, ["data.path=demo", *words]))


def part_of(state, prefix):
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def test_dinov2s_teacher_is_scored_embedded_exported_and_passed_on_unless_the_key_says_otherwise():
    photo_folder("set", 12, ["ant", "bee"])
    words = ["dinov2.yaml", "data.path=set", "data.val_fraction=0.25", "train.device=cpu"]
    words += ["train={steps: 3, batch_size: 4}", "optim.warmup_epochs=0", "log.trackers=[]"]
    assert "of the teacher's encoder" in forked.hpc("train", *words, "run.dir=run")
    assert json.loads(Path("run/eval.json").read_text())["measured_on"]["network"] == "teacher"
    assert "by the teacher" in Path("run/report.html").read_text()
    state = torch.load("run/checkpoints/step-00000003.pt")["model"]
    each = {"teacher": part_of(state, "teacher.encoder."), "student": part_of(state, "encoder.")}
    assert not torch.equal(each["teacher"]["norm.bias"], each["student"]["norm.bias"])
    for name, key in (("teacher", []), ("student", ["eval.network=student"])):
        assert name in forked.hpc("export", "run", *key, f"--out={name}.pt")
        torch.testing.assert_close(torch.load(f"{name}.pt"), each[name], rtol=0, atol=0)
        assert json.loads(Path(f"{name}.pt.json").read_text())["network"] == name
        forked.hpc("embed", "run", "set", *key, f"--out={name}.npz")
        encoder, preprocess = load_encoder("run", network=key and name)
        found = np.load(f"{name}.npz")
        expected = encoder(torch.stack([*map(preprocess, found["names"])])).detach()
        torch.testing.assert_close(encoder.state_dict(), each[name], rtol=0, atol=0)
        np.testing.assert_allclose(found["features"], expected, atol=0.02)
        later = built("dinov2.yaml", "model.weights=run", *key)
        weights.load_into(later, weights.read(later.recipe.model, later.recipe.eval.network))
        torch.testing.assert_close(later.encoder.state_dict(), each[name], rtol=0, atol=0)
    teacher, student = (np.load(f"{name}.npz")["features"] for name in each)
    assert np.abs(teacher - student).max() > 0.1


def test_other_methods_are_scored_by_their_student_and_some_have_no_teacher():
    assert (method := built("byol.yaml")).scored_encoder is method.encoder
    method = built("byol.yaml", "eval.network=teacher")
    assert method.scored_encoder is method.teacher.encoder
    with pytest.raises(InputError, match="simclr has no teacher"):
        built("simclr.yaml", "eval.network=teacher")


def test_the_first_weights_are_drawn_as_each_methods_authors_do():
    shape = "model={backbone: vit, patch_size: 2, vit_width: 256, vit_depth: 1, vit_heads: 4}"
    expected = {"dino": [0.02, 0.02], "dinov2": [0.02, 1e-6], "mae": [256**-0.5, 0.02]}
    for name, deviations in expected.items():
        vit = built(f"{name}.yaml", shape).encoder
        found = [each.std().item() for each in (vit.blocks[0].attn.proj.weight, vit.cls_token)]
        assert found == pytest.approx(deviations, rel=0.15), name
    for name, scale in (("swav", 1), ("dino", 1), ("simclr", 0)):
        resnet = built(f"{name}.yaml", "model.backbone=resnet18").encoder
        assert (resnet.layer1[0].bn2.weight == scale).all()


def test_dinov2s_prototypes_are_a_layer_with_weight_norm():
    head = built("dinov2.yaml").head
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(64, 256, bias=False))
    with torch.no_grad():
        length, direction = layer.parametrizations.weight.parameters()
        assert head.prototypes.std().item() == pytest.approx(direction.std().item(), rel=0.05)
        head.lengths.copy_(length.uniform_(1, 3))
        head.prototypes.copy_(direction)
    rows = torch.randn(5, 64)
    torch.testing.assert_close(head.logits(rows), layer(rows))
    assert built("dino.yaml").head.lengths is None


def test_dinov2s_published_recipe_has_its_authors_rates_decays_and_drop_path():
    with torch.device("meta"):
        method = built("dinov2-imagenet.yaml")
    optimizer = optim.make_optimizer(method.recipe.optim, method, Replicated())
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    own = {name: groups[id(each)] for name, each in optim.trained_parameters(method).items()}
    expected = {
        "encoder.patch_embed.proj.weight": (0.2 * 0.9**25, True),
        "encoder.cls_token": (0.9**25, True),
        "mask_token": (0.9**25, True),
        "encoder.blocks.23.ls1.gamma": (0.9, False),
        "head.lengths": (1, True),
    }
    for name, (scale, is_decayed) in expected.items():
        assert (own[name]["scale"], own[name]["adapt"]) == (pytest.approx(scale), is_decayed), name
    assert {block.drop_path.drop_prob for block in method.encoder.blocks} == {0.3}


def test_dinov2_clips_the_encoder_and_the_head_apart():
    settings = recipe.load("dinov2.yaml", ["train.clip_each=part", "train.device=cpu"])
    network = Network(settings, Bound(device=torch.device("cpu")))
    updater = Updater(settings, network, STEP)
    for parameter in network.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    updater.update(STEP)
    method = network.model
    parts = [*method.encoder.parameters(), method.mask_token], method.head.parameters()
    norms = [torch.cat([each.grad.flatten() for each in part]).norm().item() for part in parts]
    assert norms == pytest.approx([3, 3], rel=1e-3)


def test_swav_warms_up_from_its_authors_first_rate():
    schedule = Schedule.of(recipe.load("swav-imagenet.yaml", ["data.path=demo"]), 312, 31_200)
    assert [schedule(0), schedule(3119)] == pytest.approx([0.3, 4.8], abs=0.002)


@pytest.mark.parametrize(
    "words",
    ["vit_registers=2 vit_pool=mean", "vit_mlp=swiglu vit_layer_scale=0.5 vit_positions=sine",
     "vit_positions=rotary vit_layer_scale=0.5",
     "vit_positions=rotary vit_registers=3 vit_mlp=swiglu"],
)  # fmt: skip
def test_timm_gives_our_vits_features_at_any_size(words):
    method = built("mae.yaml", *(f"model.{word}" for word in words.split())).eval()
    beside = export.write(Path("encoder.pt"), method.recipe, method, 0)
    exec("\n".join(json.loads(beside.read_text())["build"]), names := {})
    names["model"].eval().load_state_dict(torch.load("encoder.pt"))
    for size in (28, 42):
        views = torch.randn(2, 3, size, size)
        torch.testing.assert_close(method.encoder(views), names["model"](views), atol=1e-5, rtol=0)


def test_a_rotary_vit_knows_the_places_of_the_patches_that_it_is_given():
    parts = built("mae.yaml", "model.vit_positions=rotary").eval().transformer()
    patches, order = torch.randn(2, 16, parts.width), torch.rand(2, 16).argsort(1)
    mixed = parts.run(patches.take_along_dim(order[..., None], 1), order, 4)
    torch.testing.assert_close(mixed[:, 0], parts.run(patches)[:, 0])
    assert not torch.allclose(mixed[:, 0], parts.run(patches, order, 4)[:, 0], atol=1e-3)


@pytest.mark.parametrize("size", ["small", "base", "large", "giant"])
def test_each_of_dinov2s_sizes_is_one_setting(size):
    import timm

    words = [f"model.backbone=dinov2-{size}", "model.vit_registers=4", "views.size=518"]
    with torch.device("meta"):
        ours = built("simclr.yaml", *words).encoder
        theirs = timm.create_model(f"vit_{size}_patch14_reg4_dinov2")
    shapes = [{name: x.shape for name, x in each.state_dict().items()} for each in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert ours.blocks[0].attn.heads == theirs.blocks[0].attn.num_heads


def test_a_released_model_is_scored_at_its_own_size_whatever_size_it_trains_at():
    import transformers

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    released = transformers.Dinov2Model(transformers.Dinov2Config(**shape, image_size=40)).eval()
    torch.nn.init.normal_(released.embeddings.position_embeddings)
    released.save_pretrained("released")
    processor = {"size": {"shortest_edge": 32}, "crop_size": {"height": 24, "width": 24}}
    processor |= {"do_center_crop": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("released/preprocessor_config.json").write_text(json.dumps(processor))
    pixels = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    np.savez("set.npz", x=pixels, y=np.arange(12) % 2)
    words = ["adapt.yaml", "model={backbone: hf/tiny/one, weights: released}", "views.size=12"]
    words += ["data={path: set.npz, val_fraction: 0.3}", "train={steps: 1, batch_size: 4}"]
    words += ["train.device=cpu", "optim.lr=1e-12", "log={report: false, trackers: []}"]
    forked.hpc("train", *words, "run.dir=run")
    scored = json.loads(Path("run/eval.json").read_text())["measured_on"]["view"]
    assert scored == "24 px, from the central 75%"
    with torch.no_grad():
        crops = torch.tensor(pixels[:, 4:28, 4:28]).permute(0, 3, 1, 2) / 127.5 - 1
        expected = released(crops).pooler_output
    forked.hpc("export", "run", "--out=adapted")
    for number, model in enumerate(("run", "adapted")):
        forked.hpc("embed", model, "set.npz", f"--out={number}.npz")
        np.testing.assert_allclose(np.load(f"{number}.npz")["features"], expected, atol=1e-5)
