"""A tiny model of each released family, against the library that its makers publish it in."""

import copy
import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from pipelines.pixels import Pixels
from tests import forked
from tests.train.methods import steps
from train import methods
from train.checkpoints import export, weights
from train.data import facts
from train.encoders.layers import at_any_size
from train.encoders.libraries import adapter_for, transformer_in
from train.settings.config import METHODS

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

OWN, SIZES = 32, (32, 16, 48)
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = BLOCKS | {"intermediate_size": 16, "image_size": OWN, "patch_size": 8}
TEXT = BLOCKS | {"vocab_size": 4, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TOWERS = {"vision_config": VIT, "text_config": TEXT}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "image_size": OWN}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}


def pooled(outputs):
    return outputs.pooler_output.flatten(1)


def token(outputs):
    return outputs.last_hidden_state[:, 0]


def mean(outputs):
    return outputs.last_hidden_state.mean(1)


HF = {
    "vit": ("ViTForImageClassification", VIT, token),
    "mae": ("ViTMAEForPreTraining", VIT | {"decoder_num_hidden_layers": 0}, token),
    "ijepa": ("IJepaModel", VIT, mean),
    "dinov2": ("Dinov2Model", VIT, pooled),
    "registers": ("Dinov2WithRegistersModel", VIT, pooled),
    "dinov3": ("DINOv3ViTModel", VIT | {"num_register_tokens": 2}, pooled),
    "clip": ("CLIPModel", TOWERS, pooled),
    "siglip": ("SiglipModel", TOWERS, pooled),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, pooled),
    "dinov3-convnext": ("DINOv3ConvNextModel", STAGES, pooled),
    "swin": ("SwinForImageClassification", SWIN | {"image_size": OWN}, pooled),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}, pooled),
}
TINY = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8}
ANY = {"img_size": OWN, "dynamic_img_size": True}
NARROW = {"dims": (8, 8, 8, 16), "depths": (1, 1, 1, 1), "patch_size": 1}
TIMM = {  # A name, the arguments that make it tiny, and those that make it as its makers ran it.
    "vit": ("vit_base_patch16_224.augreg_in21k", TINY, ANY),
    "mae": ("vit_base_patch16_224.mae", TINY, ANY),
    "ijepa": ("vit_huge_patch14_gap_224.in1k_ijepa", TINY, ANY),
    "dinov2": ("vit_small_patch14_dinov2.lvd142m", TINY, ANY),
    "registers": ("vit_small_patch14_reg4_dinov2.lvd142m", TINY, ANY),
    "dinov3": ("vit_small_patch16_dinov3.lvd1689m", TINY, ANY | {"global_pool": "token"}),
    "clip": ("vit_base_patch16_clip_224.openai", TINY, ANY | {"act_layer": "quick_gelu"}),
    "siglip": ("vit_base_patch16_siglip_224.webli", TINY, ANY),
    "convnext": ("convnext_tiny.fb_in1k", NARROW, {}),
    "dinov3-convnext": ("convnext_tiny.dinov3_lvd1689m", NARROW, {}),
    "swin": ("swin_tiny_patch4_window7_224.ms_in1k", SWIN, {"img_size": OWN, "strict_img_size": 0}),
    "resnet": ("resnet18.a1_in1k", {"channels": (8, 8, 8, 16)}, {}),
}
FAMILIES = [(library, family) for library in ("hf", "timm") for family in HF]
VITS = [each for each in FAMILIES if TIMM[each[1]][0].startswith("vit_")]


def shaken(model):
    """Fresh norms, layer scales and tokens are 0 or 1, which would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def shrink_timm(patch):
    """Make each of timm's models above tiny, with OWN as its published size."""
    create, published = timm.create_model, timm.models.get_pretrained_cfg
    tiny = {name: options for name, options, _ in TIMM.values()}

    def at_our_size(*arguments, **options):
        return replace(published(*arguments, **options), input_size=(3, OWN, OWN))

    patch.setattr(timm, "create_model", lambda name, **more: create(name, **tiny[name], **more))
    patch.setattr(timm.models, "get_pretrained_cfg", at_our_size)


@pytest.fixture
def tiny_timm(monkeypatch):
    shrink_timm(monkeypatch)


def release(library, family):
    """Save a model. Return the keys that start from it, and its library's way to its features."""
    torch.manual_seed(0)
    if library == "timm":
        name, _, options = TIMM[family]
        model = shaken(timm.create_model(name, num_classes=0, **options))
        torch.save(model.state_dict(), f"{family}.pt")
        return [f"model.backbone=timm/{name}", f"model.weights={family}.pt"], model
    kind = getattr(transformers, HF[family][0])
    model = shaken(kind(kind.config_class(**copy.deepcopy(HF[family][1]))))
    model.save_pretrained(family)
    tower = model if "dinov3" in family else getattr(model, "vision_model", model.base_model)
    tower.config.mask_ratio = 0.0
    words = ["model.backbone=hf/tiny/model", f"model.weights={family}"]
    return words, functools.partial(through_transformers, tower, family)


def through_transformers(model, family, views):
    size, options = views.shape[-1], {}
    if size != OWN and family in ("vit", "mae", "ijepa", "clip", "siglip"):
        options = {"interpolate_pos_encoding": True}
    if family == "swin":  # It changes itself as it runs.
        model, options = copy.deepcopy(model), {"always_partition": size < OWN}
    return HF[family][2](model(views, **options))


def started(words, pixels=None, **changes):
    """Return a run's recipe, and its method with the first weights."""
    settings = recipe.load("simclr.yaml", words)
    name = settings.model.first_weights
    name = name if isinstance(name, str) else settings.model.backbone
    found = replace(adapter_for(settings.model.backbone).describe(name, settings.model), **changes)
    settings = facts.attached(settings, pixels, release=found)
    method = methods.build(settings).eval()
    if isinstance(settings.model.weights, Path):
        weights.load_into(method, weights.read(settings.model))
    return settings, method


def rebuilt(settings, method):
    about, names = json.loads(export.write(Path("out.pt"), settings, method, 0).read_text()), {}
    exec("\n".join(about["build"]), names)
    names["model"].load_state_dict(torch.load("out.pt"))
    return names["model"].eval()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("library", "family"), FAMILIES)
@torch.no_grad()
def test_the_features_are_the_makers_at_the_start_and_after_an_export(library, family, tiny_timm):
    words, theirs = release(library, family)
    settings, method = started([*words, "views.size=16", "views.eval_size=48"])
    batches = [torch.randn(2, 3, size, size) for size in SIZES]
    for views in batches:
        assert_same(method.encoder(views), theirs(views))
        assert_same(at_any_size(method.encoder, views), theirs(views))

    shaken(method)
    found = rebuilt(settings, method)(batches[-1])
    assert_same(HF[family][2](found) if library == "hf" else found, method.encoder(batches[-1]))
    if library == "hf":
        export.write(Path("out"), settings, method, 0)
        loaded = transformers.AutoModel.from_pretrained("out")
        for views in batches:
            assert_same(through_transformers(loaded, family, views), method.encoder(views))


@pytest.mark.parametrize(("library", "family"), VITS)
@torch.no_grad()
def test_kept_patches_are_as_if_attention_saw_no_others(library, family, tiny_timm, monkeypatch):
    words, theirs = release(library, family)
    encoder = started([*words, "views.size=48"])[1].encoder.train()  # DINOv3 would jitter now.
    views, kept = torch.randn(2, 3, 48, 48), torch.rand(2, 36).argsort(1)[:, :9]
    parts = transformer_in(encoder)
    chosen = parts.placed(parts.patches(views)).take_along_dim(kept[..., None], 1)
    ours = parts.run(chosen, kept, side=6)

    first = parts.prefix.shape[1]
    places = torch.cat([torch.arange(first).expand(2, -1), first + kept], 1)
    seen = torch.zeros(2, first + 36, dtype=torch.bool).scatter(1, places, True)[:, None, None]
    attend = torch.nn.functional.scaled_dot_product_attention

    def only_to_kept(query, key, value, *_, scale=None, **options):
        return attend(query, key, value, seen, scale=scale)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", only_to_kept)
    if library == "timm":
        finals = theirs.forward_features(views)
    else:
        tower = theirs.args[0]
        unshuffled = {"noise": torch.arange(36).expand(2, -1)} if family == "mae" else {}
        finals = tower(views, interpolate_pos_encoding=True, **unshuffled).last_hidden_state
        finals = tower.post_layernorm(finals) if family == "clip" else finals
    assert_same(ours, finals.take_along_dim(places[..., None], 1))


SMALL = ["train.batch_size=4", "train.device=cpu", "eval.enabled=false", "train.steps=6"]
SMALL += ["optim.warmup_epochs=0", "train.precision=fp64", "optim.name=lars", "views.size=24"]
SMALL += ["model.head_width=16", "model.head_out=8"]
FEWER = {
    "dino": ["method.prototypes=16", "views.groups.local.size=16"],
    "dinov2": ["method.prototypes=16", "views.groups.local.size=16"],
    "swav": ["method.prototypes=16", "views.groups.local.size=16"],
    "mae": ["method.decoder_depth=1", "method.decoder_width=16", "method.decoder_heads=2"],
    "lejepa": ["views.groups.local.size=16"],
}


def take_steps(chosen, more, out):
    shrink_timm(pytest.MonkeyPatch())
    recipes, saved = {}, functools.cache(release)
    for library, family, name in chosen:
        start = (
            [f"{name}.yaml"] if name != "supervised" else ["simclr.yaml", f"train.objective={name}"]
        )
        words = [*start, *saved(library, family)[0], *FEWER.get(name, [])]
        recipes[f"{library} {family} {name}"] = words
    steps.take(recipes, [*SMALL, *more], out)


def test_each_vit_takes_steps_under_the_methods_on_five_bands():
    """All of them mask and drop patches. The other methods only call them, and so take turns."""
    others = [name for name in METHODS if name not in ("dinov2", "mae", "distill")]
    chosen = [
        (*vit, name)
        for number, vit in enumerate(VITS)
        for name in ("dinov2", "mae", others[number % len(others)])
    ]
    images = np.random.default_rng(0).integers(0, 4000, (8, 24, 24, 5), np.uint16)
    for number, image in enumerate(images):
        (folder := Path("five", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", image)
    forked.call(take_steps, chosen, ["data.path=five"], "out.pt")
    for name, result in torch.load("out.pt").items():
        assert result["losses"].isfinite().all(), name
        assert result["losses"].dtype == torch.float64, name
        assert not result["waits"], name
        assert (16, 5, 8, 8) in [weight.shape for weight in result["model"].values()], name


@pytest.mark.parametrize(
    ("library", "family"), [("hf", "dinov3"), ("hf", "clip"), ("hf", "siglip"), ("timm", "dinov3")]
)
def test_the_parts_compile_as_one_graph(library, family, tiny_timm):
    encoder = started([*release(library, family)[0], "views.size=16"])[1].encoder.train()

    def two_patches(views, kept):
        parts = transformer_in(encoder)
        return parts.pool(parts.run(parts.placed(parts.patches(views))[:, :2], kept, side=2))

    given = torch.randn(2, 3, 16, 16), torch.tensor([[0, 1], [0, 1]])
    torch.compiler.reset()
    compiled = torch.compile(two_patches, backend="eager", fullgraph=True)
    assert_same(compiled(*given), two_patches(*given))


@pytest.mark.parametrize(("library", "family"), FAMILIES)
@torch.no_grad()
def test_five_bands_start_from_the_filters_for_three(library, family, tiny_timm):
    words, theirs = release(library, family)
    five = Pixels(kind="values", dtype="uint16", bands=5, channels=())
    encoder = started([*words, "views.size=32"], five)[1].encoder
    views = torch.randn(2, 5, OWN, OWN)
    folded = torch.cat([views[:, :2] + views[:, 3:], views[:, 2:3]], 1) * 3 / 5
    assert_same(encoder(views), theirs(folded))


@torch.no_grad()
def test_an_unknown_architecture_needs_the_key_which_also_overrules_a_known_one():
    model = shaken(transformers.DeiTModel(transformers.DeiTConfig(**VIT)))
    model.save_pretrained("deit")
    words = ["model.backbone=hf/tiny/model", "model.weights=deit", "views.size=16"]
    with pytest.raises(InputError, match=r"type deit(?s:.*)model\.features"):
        started(words)
    views = torch.randn(2, 3, 16, 16)
    for take in (pooled, token, mean):
        encoder = started([*words, f"model.features={take.__name__}"])[1].encoder
        assert_same(encoder(views), take(model(views, interpolate_pos_encoding=True)))

    words, theirs = release("hf", "registers")
    encoder = started([*words, "views.size=16", "model.features=mean"])[1].encoder
    assert_same(encoder(views), theirs.args[0](views).last_hidden_state[:, -4:].mean(1))
    with pytest.raises(InputError, match="has only mean"):
        started([*release("hf", "ijepa")[0], "views.size=16", "model.features=token"])


@torch.no_grad()
def test_a_run_from_before_releases_had_a_size_keeps_its_grid_and_its_features(tiny_timm):
    older, views = {"size": None, "crop": None, "built_size": None}, torch.randn(2, 3, 16, 16)
    settings, method = started([*release("hf", "ijepa")[0], "views.size=16"], **older)
    assert method.encoder.model.embeddings.position_embeddings.shape[1] == 4
    assert_same(method.encoder(views), token(rebuilt(settings, method)(views)))
    method = started([*release("timm", "dinov3")[0], "views.size=16"], **older)[1]
    assert method.encoder.global_pool == "avg"


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("vit", {"num_hidden_layers": 1}, "no place for .*layers?.1"),
        ("clip", {"vision_config": VIT | {"num_hidden_layers": 1}}, "no place for .*layers.1"),
        ("registers", {"model_type": "dinov2"}, "no place for embeddings.register_tokens"),
        ("registers", {"num_register_tokens": 1}, "another shape for embeddings.register_tokens"),
        ("dinov2", {"model_type": "dinov2_with_registers"}, "lack embeddings.register_tokens"),
    ],
)
def test_no_tensor_of_a_folders_encoder_is_dropped_or_left_random(family, change, message):
    words, config = release("hf", family)[0], Path(family, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        started([*words, "views.size=32"])


@pytest.mark.parametrize(
    ("kind", "options", "view"),
    [
        ("BitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 24}, (24, 0.75)),
        ("CLIPImageProcessor", {}, (224, 1.0)),
        ("ViTImageProcessor", {"size": 48}, (48, "whole")),
        ("ConvNextImageProcessor", {"size": 224}, (224, 0.875)),
        ("ConvNextImageProcessor", {"size": 384}, (384, "whole")),
    ],
)
def test_a_processors_view_is_taken_over_and_an_export_hands_it_on(kind, options, view):
    words, theirs = release("hf", "dinov2")[0], getattr(transformers, kind)(**options, resample=3)
    theirs.save_pretrained("dinov2")
    found = started([*words, "views.size=16"])[0].model.release
    assert (found.size, found.crop, found.built_size) == (*view, OWN)

    scored = [f"views.eval_size={found.size}", f"views.eval_crop={found.crop}"]
    export.write(Path("out"), *started([*words, "views.size=16", *scored]), 0)
    ours, image = transformers.AutoImageProcessor.from_pretrained("out"), Image.radial_gradient("L")
    image, plain = image.resize((300, 200)).convert("RGB"), {"do_normalize": False}
    assert_same(*(each(image, **plain).pixel_values[0] for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("timm/vit_small_patch14_dinov2.lvd142m", (518, 1.0, 518)),
        ("timm/vit_large_patch14_clip_336.laion2b_ft_in12k_in1k", (336, "whole", 336)),
        ("timm/mixer_b16_224.goog_in21k", (None, 0.875, 224)),
        ("resnet50.IMAGENET1K_V2", (224, 224 / 232, 224)),
        ("vit_b_16.IMAGENET1K_SWAG_E2E_V1", (384, 1.0, 384)),
    ],
)
def test_a_name_tells_the_size_and_the_crop(name, sizes):
    found = adapter_for(name).describe(name, recipe.load("simclr.yaml", []).model)
    assert (found.size, found.crop, found.built_size) == sizes


@torch.no_grad()
def test_torchvisions_vit_is_resampled_as_torchvision_does_it(monkeypatch):
    def tiny(name, image_size):
        return torchvision.models.VisionTransformer(image_size, 8, 2, 2, hidden_dim=16, mlp_dim=16)

    monkeypatch.setattr(torchvision.models, "get_model", tiny)
    words = ["model.backbone=vit_b_16", "model.weights=pretrained", "views.size=16"]
    settings, method = started([*words, "views.eval_size=48"], built_size=OWN)
    encoder, views = copy.deepcopy(shaken(method).encoder), torch.randn(2, 3, 48, 48)
    assert encoder.encoder.pos_embedding.shape[1] == 17
    theirs = rebuilt(settings, method)
    shaken(method)  # A teacher is such a copy, and must not run its student's weights.
    assert_same(encoder(views), theirs(views))
