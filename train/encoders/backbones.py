"""Encoders: networks from a batch of views to a vector of features for each."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hpc.errors import InputError, suggest
from hpc.settings.config import RunConfig
from hpc.state import user_code
from pipelines.config import ViewsConfig
from train.encoders import huggingface, released
from train.encoders.vit import Vit, check_patches
from train.settings.model_config import ModelConfig, Pretrained


@dataclass(frozen=True)
class Backbone:
    encoder: nn.Module
    """Its parameters keep their library's names, so that library can load them."""

    classifier: str | None = None
    """The name of the last layer, which was taken off."""

    options: dict[str, Any] | None = None
    """What the library's constructor needs beside the name."""


def build(config: ModelConfig, views: ViewsConfig, run: RunConfig | None = None) -> Backbone:
    """The weights are random. `run` has the user's code, and what is kept of a released model."""
    run = run or RunConfig()
    if config.backbone == "convnet":
        return Backbone(_convnet(config, views.channels))
    if config.backbone == "vit":
        return _vit(config, views)
    if config.backbone.startswith("hf/"):
        return Backbone(huggingface.Encoder(released.describe(config, run).config, config, views))
    if config.backbone.startswith("timm/"):
        return _timm(config, views)
    if ":" in config.backbone:
        return _users_own(config.backbone, views, run)
    return _resnet(config, views.channels) if config.is_resnet else _torchvision(config, views)


def _convnet(config: ModelConfig, channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    sizes = pairwise((channels, *config.widths))
    for (before, after), stride in zip(sizes, config.strides, strict=True):
        convolution = nn.Conv2d(before, after, kernel_size=3, stride=stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    pool = nn.AdaptiveAvgPool2d(1) if config.pool else nn.Identity()
    return nn.Sequential(*layers, pool, nn.Flatten())


def _vit(config: ModelConfig, views: ViewsConfig) -> Backbone:
    check_patches(views.size, config.patch_size, "views.size")
    for_timm = {
        "img_size": views.size,
        "patch_size": config.patch_size,
        "in_chans": views.channels,
        "embed_dim": config.vit_width,
        "depth": config.vit_depth,
        "num_heads": config.vit_heads,
        "global_pool": "avg" if config.vit_pool == "mean" else "token",
        "fc_norm": False,
        "init_values": config.vit_layer_scale,
    }
    return Backbone(Vit(config, views.size, views.channels), "head", for_timm)


def _resnet(config: ModelConfig, channels: int) -> Backbone:
    import torchvision

    resnet = torchvision.models.get_model(config.backbone, zero_init_residual=True)
    if config.small_stem:
        resnet.conv1 = nn.Conv2d(channels, 64, kernel_size=3, padding=1, bias=False)
        resnet.maxpool = nn.Identity()
    elif channels != 3:
        resnet.conv1 = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
    if not config.pool:
        resnet.avgpool = nn.Identity()
    resnet.fc = nn.Identity()
    return Backbone(resnet, "fc")


def _torchvision(config: ModelConfig, views: ViewsConfig) -> Backbone:
    import torchvision

    options: dict[str, Any] = {}
    if config.backbone.startswith("vit_"):
        options = {"image_size": views.size}
    elif config.backbone in ("googlenet", "inception_v3"):
        # Their published weights expect another normalisation, which transform_input makes.
        published = isinstance(config.weights, Pretrained) and views.pixels.are_photos
        options = {"aux_logits": False, "init_weights": False, "transform_input": published}
    try:
        network = torchvision.models.get_model(config.backbone, **options)
    except AssertionError as error:
        raise InputError(
            f"views.size is {views.size}, but {config.backbone} says: {error}"
        ) from None
    layers = [n for n, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    network.set_submodule(layers[-1], nn.Identity())
    if views.channels != 3:
        rgb: Any = network.get_submodule(layers[0])
        settings = rgb.out_channels, rgb.kernel_size, rgb.stride, rgb.padding
        network.set_submodule(
            layers[0], nn.Conv2d(views.channels, *settings, bias=rgb.bias is not None)
        )
    return Backbone(network, layers[-1], options)


def _timm(config: ModelConfig, views: ViewsConfig) -> Backbone:
    import timm

    name = config.backbone.removeprefix("timm/")
    options: dict[str, Any] = {"in_chans": views.channels}
    options |= {"drop_path_rate": config.drop_path} if config.drop_path else {}
    try:
        published = timm.models.get_pretrained_cfg(name)
        if published and published.fixed_input_size:
            options["img_size"] = views.size
        network = timm.create_model(name, num_classes=0, **options)
    except (RuntimeError, TypeError) as error:
        hint = suggest(name, timm.list_models()) * (not timm.is_model(name))
        raise InputError(f"model.backbone is timm/{name}, but timm says: {error}.{hint}") from None
    classifier = published.classifier if published else None
    return Backbone(network, classifier if isinstance(classifier, str) else None, options)


def _users_own(name: str, views: ViewsConfig, run: RunConfig) -> Backbone:
    function = user_code.load("model.backbone", name, run)
    taken = user_code.parameters_of(function)
    options: dict[str, Any] = {"channels": views.channels, "shape": views.shape}
    # With photos, an argument that has a default may mean something else, such as a layer's width.
    options = {
        key: value
        for key, value in options.items()
        if key in taken and (taken[key].default is taken[key].empty or not views.pixels.are_photos)
    }
    if not isinstance(network := function(**options), nn.Module):
        raise InputError(f"model.backbone is {name}, which must return a torch.nn.Module.")
    if views.kind == "none":
        network.register_forward_pre_hook(_contiguous)
    return Backbone(network, options=options)


def _contiguous(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Rows that are shaped like images would otherwise come with their channels last in memory."""
    return inputs[0].contiguous(), *inputs[1:]
