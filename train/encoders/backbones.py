"""Encoders: networks from a batch of views to a vector of features for each."""

import pkgutil
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from hpc.errors import InputError
from pipelines.config import ViewsConfig
from train.config import ModelConfig, Pretrained


@dataclass(frozen=True)
class Backbone:
    encoder: nn.Module
    """Its parameters keep their library's names, so that library can load them."""

    classifier: str | None = None
    """The name of the last layer, which was taken off."""

    options: dict[str, Any] | None = None
    """What the library's constructor needs beside the name."""


def build(config: ModelConfig, views: ViewsConfig) -> Backbone:
    if config.backbone == "convnet":
        return Backbone(_convnet(config, views.channels))
    if config.backbone.startswith("timm/"):
        return _timm(config.backbone.removeprefix("timm/"), views)
    if ":" in config.backbone:
        return Backbone(_users_own(config.backbone))
    return _resnet(config, views.channels) if config.is_resnet else _torchvision(config, views)


def _convnet(config: ModelConfig, channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    sizes = pairwise((channels, *config.widths))
    for (before, after), stride in zip(sizes, config.strides, strict=True):
        convolution = nn.Conv2d(before, after, kernel_size=3, stride=stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    pool = nn.AdaptiveAvgPool2d(1) if config.pool else nn.Identity()
    return nn.Sequential(*layers, pool, nn.Flatten())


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
        published = isinstance(config.weights, Pretrained)
        options = {"aux_logits": False, "init_weights": False, "transform_input": published}
    try:
        network = torchvision.models.get_model(config.backbone, **options)
    except AssertionError as error:
        raise InputError(
            f"views.size is {views.size}, but {config.backbone} says: {error}"
        ) from None
    layers = [n for n, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    network.set_submodule(layers[-1], nn.Identity())
    return Backbone(network, layers[-1], options)


def _timm(name: str, views: ViewsConfig) -> Backbone:
    import timm

    options = {"in_chans": views.channels}
    try:
        published = timm.models.get_pretrained_cfg(name)
        if published and published.fixed_input_size:
            options["img_size"] = views.size
        network = timm.create_model(name, num_classes=0, **options)
    except RuntimeError as error:
        raise InputError(f"model.backbone is timm/{name}, but timm says: {error}") from None
    classifier = published.classifier if published else None
    return Backbone(network, classifier if isinstance(classifier, str) else None, options)


def _users_own(name: str) -> nn.Module:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"model.backbone is {name}, which can't be imported: {error}.\n"
            "Put its file in the working folder, and in run.code."
        ) from None
    if not isinstance(network := function(), nn.Module):
        raise InputError(f"model.backbone is {name}, which must return a torch.nn.Module.")
    return network
