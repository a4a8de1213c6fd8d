"""Checkpoints in the layouts of the released models' makers, and of transformers."""

import re
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from hpc.errors import InputError
from hpc.settings import recipe
from train import methods
from train.checkpoints import weight_files, weights
from train.encoders import released

timm = pytest.importorskip("timm")

WIDTH, SIZE = 24, 56
VIT = {"embed_dim": WIDTH, "depth": 2, "num_heads": 2, "img_size": SIZE, "patch_size": 14}
SMALL = {
    "vit": VIT,
    "convnext": {"dims": [8] * 4, "depths": [1, 1, 2, 1]},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "img_size": SIZE},
}
OURS = f"model={{backbone: vit, patch_size: 14, vit_width: {WIDTH}, vit_depth: 2, vit_heads: 2}}"
SCALED, ROTARY = "model.vit_layer_scale=1", "model.vit_positions=rotary"
REGISTERS, SWIGLU = "model.vit_registers=4", "model.vit_mlp=swiglu"
VIEWS = torch.randn(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def timm_builds_small_models(monkeypatch):
    create = timm.create_model

    def small(name, **options):
        return create(name, **options | SMALL[name.partition("_")[0]])

    monkeypatch.setattr(timm, "create_model", small)


@torch.no_grad()
def shaken(model):
    """No tensor keeps a value, such as 0 or 1, that the backbone starts with too."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def loaded(content, *words, name="simclr.yaml"):
    torch.save(content, "given.pth")
    settings = recipe.load(name, [*words, f"views.size={SIZE}", "model.weights=given.pth"])
    method = methods.build(settings).eval()
    return method, weights.load_into(method, weights.read(settings.model))


def spelt(state, table, prefix=""):
    for old, new in table.items():
        state = {re.sub(old, new, name): weight for name, weight in state.items()}
    return {prefix + name: weight for name, weight in state.items()}


def as_dinov2(state):
    if "reg_token" in state:
        place = torch.randn(1, 1, WIDTH)
        state["cls_token"] = state["cls_token"] - place
        state["pos_embed"] = torch.cat([place, state["pos_embed"]], 1)
    table = {"reg_token": "register_tokens", r"blocks\.(\d)": r"blocks.\1.\1"}
    if len(state["blocks.0.mlp.fc1.bias"]) != 4 * WIDTH:
        table |= {"fc1": "w12", "fc2": "w3"}
    state |= {"mask_token": torch.full([1, WIDTH], 7.0)}
    return {"teacher": spelt(state, table, "backbone.") | {"dino_head.mlp.0.bias": torch.ones(1)}}


def as_dinov3(state):
    for block in ("blocks.0.attn.", "blocks.1.attn."):
        query, value = (state.pop(f"{block}{x}_bias", torch.zeros(WIDTH)) for x in "qv")
        state[f"{block}qkv.bias"] = torch.cat([query, torch.randn(WIDTH), value])
        state[f"{block}qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(WIDTH)
    table = {"reg_token": "storage_tokens", r"gamma_(\d)": r"ls\1.gamma"}
    if "blocks.0.mlp.fc1_g.bias" in state:
        table |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    periods = torch.logspace(0, 2, 4)[:3].bfloat16()
    return spelt(state, table) | {"rope_embed.periods": periods, "mask_token": torch.ones(1, WIDTH)}


def as_mae(state):
    decoder = {"mask_token": torch.ones(1, 1, WIDTH), "decoder_embed.bias": torch.ones(WIDTH)}
    return {"model": state | decoder}


def as_ijepa(state):
    student = {name: weight + 1 for name, weight in state.items()}
    return {"encoder": spelt(student, {}, "module."), "target_encoder": spelt(state, {}, "module.")}


def as_clip(state):
    state |= {"cls_token": state["cls_token"][0, 0], "pos_embed": state["pos_embed"][0]}
    table = {"cls_token": "class_embedding", "pos_embed": "positional_embedding"}
    table |= {"patch_embed.proj": "conv1", "norm_pre": "ln_pre", "^norm": "ln_post", "norm": "ln_"}
    table |= {"blocks": "transformer.resblocks", r"qkv\.": "in_proj_", "attn.proj": "attn.out_proj"}
    image = spelt(state, table | {"fc1": "c_fc", "fc2": "c_proj"}, "visual.")
    others = {"visual.proj": torch.ones(WIDTH, 4), "positional_embedding": torch.ones(5, 4)}
    return image | others | {"input_resolution": torch.tensor(SIZE)}


def as_siglip(state):
    return spelt(state, {}, "visual.trunk.") | {"text.ln_final.bias": torch.ones(1)}


def as_convnext(state):
    table = {"stem": "downsample_layers.0", r"stages.(\d).downsample": r"downsample_layers.\1"}
    table |= {"blocks.": "", "conv_dw": "dwconv", "mlp.fc": "pwconv", "head.norm": "norm"}
    return {"model": spelt(state, table) | {"head.bias": torch.ones(3)}}


def as_swin(state):
    constants = {"layers.0.blocks.1.attn_mask": torch.ones(4, 49, 49), "head.bias": torch.ones(3)}
    return {"model": spelt(state, {"layers.1.downsample": "layers.0.downsample"}) | constants}


FAMILIES = {
    "dinov2": ("vit_small_patch14_dinov2", as_dinov2, "mask_token, dino_head"),
    "registers": ("vit_small_patch14_reg4_dinov2", as_dinov2, "mask_token, dino_head"),
    "giant": ("vit_giant_patch14_reg4_dinov2", as_dinov2, "mask_token, dino_head"),
    "dinov3": ("vit_small_patch16_dinov3", as_dinov3, "mask_token"),
    "biased": ("vit_small_plus_patch16_dinov3_qkvb", as_dinov3, "mask_token"),
    "mae": ("vit_base_patch16_224", as_mae, "mask_token, decoder_embed"),
    "ijepa": ("vit_huge_patch14_gap_224", as_ijepa, "model.weights_part can choose encoder"),
    "clip": ("vit_base_patch16_clip_quickgelu_224", as_clip, "proj, positional_embedding"),
    "siglip": ("vit_base_patch16_siglip_224", as_siglip, "text"),
    "convnext": ("convnext_tiny", as_convnext, "head.fc"),
    "swin": ("swin_tiny_patch4_window7_224", as_swin, "attn_mask, head.fc"),
}


def made(family, **options):
    """Return timm's model, and a checkpoint of it in its makers' layout."""
    name, as_makers, _ = FAMILIES[family]
    options |= {"global_pool": "token"} if "dinov3" in name else {}
    model = shaken(timm.create_model(name, num_classes=0, **options))
    return model, as_makers(model.state_dict())


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_in_its_makers_layout_gives_timm_the_same_features(family):
    (model, content), (name, _, named) = made(family), FAMILIES[family]
    method, words = loaded(content, f"model.backbone=timm/{name}")
    encoder = method.backbone.as_published
    assert_same(encoder.forward_features(VIEWS), model.forward_features(VIEWS))
    assert named in words


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mae", []),
        ("giant", [SCALED, REGISTERS, SWIGLU]),
        ("dinov3", [SCALED, REGISTERS, ROTARY]),
    ],
)
def test_a_file_in_its_makers_layout_gives_our_vit_the_same_features(family, keys):
    model, content = made(family)
    encoder = loaded(content, OURS, *keys)[0].encoder
    assert_same(encoder(VIEWS), model(VIEWS))


def test_positions_of_registers_are_added_to_them():
    model = shaken(timm.create_model("vit_base_patch16_224", num_classes=0, reg_tokens=4))
    assert_same(loaded(model.state_dict(), OURS, REGISTERS)[0].encoder(VIEWS), model(VIEWS))


@pytest.mark.parametrize(("family", "value"), [("dinov2", 7), ("mae", 0)])
def test_dinov2_takes_the_mask_token_of_an_encoder_and_not_of_a_decoder(family, value):
    keys = [OURS, SCALED if family == "dinov2" else "model.vit_layer_scale="]
    method, words = loaded(made(family)[1], *keys, "method.prototypes=8", name="dinov2.yaml")
    assert method.mask_token.flatten().tolist() == [value] * WIDTH
    assert ("mask_token" in words) == (not value)


PLAIN, WITH_REGISTERS = "vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"


@pytest.mark.parametrize(
    ("family", "backbone", "changes", "message"),
    [
        ("registers", PLAIN, {}, r"also have reg_token.*timm/vit_\*_patch14_reg4_dinov2"),
        ("dinov2", WITH_REGISTERS, {}, "lack reg_token"),
        ("dinov2", "vit_base_patch16_224", {}, "also have blocks.0.ls1.gamma"),
        ("clip", "vit_base_patch16_224", {}, "also have norm_pre"),
        ("clip", "vit_base_patch16_clip_224", {}, "has QuickGELU"),
        ("siglip", "vit_huge_patch14_gap_224", {}, "also have attn_pool"),
        ("ijepa", "vit_base_patch16_224", {}, "lack cls_token.*gap_224"),
        ("convnext", "vit_base_patch16_224", {}, "need timm/convnext"),
        ("biased", "vit_small_plus_patch16_dinov3", {}, "also have blocks.0.attn.q_bias"),
        ("dinov3", None, {"blocks.1.attn.qkv.bias_mask": torch.ones(3 * WIDTH)}, "attn.k_bias"),
        ("dinov3", None, {"cls_norm.bias": torch.ones(WIDTH)}, "also have cls_norm.bias"),
        ("dinov3", None, {"rope_embed.periods": torch.ones(3)}, "rope_embed.periods"),
        ("dinov3", None, {"norm.bias": None}, "lack norm.bias"),
    ],
)
def test_no_tensor_of_an_encoder_is_dropped_or_left_random(family, backbone, changes, message):
    content = {name: w for name, w in (made(family)[1] | changes).items() if w is not None}
    backbone = backbone or FAMILIES[family][0]
    with pytest.raises(InputError, match=f"(?s){message}.*model.backbone is timm/{backbone}"):
        loaded(content, f"model.backbone=timm/{backbone}")


def test_the_tensors_of_a_torchscript_archive_are_read():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(nn.BatchNorm2d(4))).eval()
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated TorchScript.
        torch.jit.save(torch.jit.trace(shaken(model), VIEWS), path := Path("traced.pt"))
    torch.testing.assert_close(weight_files.read(path), dict(model.state_dict()))


def of_transformers(family):
    """Return a model with a classifier or with two towers, and the tensors of its file."""
    transformers = pytest.importorskip("transformers")
    vit = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    vit |= {"intermediate_size": 8}
    image = vit | {"image_size": SIZE, "patch_size": 14}
    options = {
        "vit": image,
        "dinov2_with_registers": image | {"use_swiglu_ffn": True},
        "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "image_size": SIZE},
        "clip": {"vision_config": image, "text_config": vit},
    }
    config = transformers.AutoConfig.for_model(family, **options[family])
    auto = (
        transformers.AutoModel if family == "clip" else transformers.AutoModelForImageClassification
    )
    model = shaken(auto.from_config(config))
    model.save_pretrained("hub")  # It writes the key names of the files on the hub.
    return model, safetensors.torch.load_file("hub/model.safetensors")


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(released, "fetch", lambda *_: Path("hub"))


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("family", ["vit", "dinov2_with_registers", "swin", "clip"])
def test_a_lone_file_of_transformers_loads_with_its_old_names(family):
    model, content = of_transformers(family)
    method, words = loaded(content, "model.backbone=hf/any/name")
    theirs = model.vision_model if family == "clip" else model.base_model
    ours = method.backbone.as_published
    assert_same(ours(VIEWS).last_hidden_state, theirs(VIEWS).last_hidden_state)
    assert ("text_model" if family == "clip" else "classifier") in words


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("backbone", "changes", "message"),
    [
        ("hf/any/name", {"vit.embeddings.register_tokens": torch.ones(1)}, "have embeddings.reg"),
        ("hf/any/name", {"vit.encoder.layer.0.output.dense.bias": None}, "lack .*bias"),
        ("hf/any/name", {"vit.layernorm.bias": torch.ones(3)}, r"layernorm.bias is \[3\]"),
        ("timm/vit_base_patch16_224", {}, "need hf/ORG/NAME"),
    ],
)
def test_what_transformers_would_drop_or_fill_in_is_refused(backbone, changes, message):
    content = {
        name: w for name, w in (of_transformers("vit")[1] | changes).items() if w is not None
    }
    with pytest.raises(InputError, match=message):
        loaded(content, f"model.backbone={backbone}")
