"""The keys that have no effect in a recipe, and why. Nothing here imports torch."""

from collections.abc import Iterator
from typing import Any

from train.config import METHODS

_COLORS = "color_strength color_jitter color_probability gray_probability blur_probability"
_VIT = "patch_size vit_width vit_depth vit_heads vit_positions vit_layer_scale vit_pool"
_HEAD = "head_norm head_width head_out"
_WITH_TEMPERATURE = ("simclr", "mocov3", "swav", "dino", "dinov2")


def of(settings: dict[str, Any]) -> dict[str, str]:
    """`settings` is the whole recipe under dotted keys."""
    return {
        f"{section}.{name}": why
        for is_idle, section, names, why in _rules(settings)
        if is_idle
        for name in names.split()
    }


def _rules(settings: dict[str, Any]) -> Iterator[tuple[object, str, str, str]]:
    kind, method = settings["views.kind"], settings["train.objective"]
    backbone, optimizer = settings["model.backbone"], settings["optim.name"]
    by_kind, by_method = f"views.kind is {kind}", f"train.objective is {method}"
    yield kind != "foveated", "views", "windows fixations max_angle eval_fixations", by_kind
    yield kind != "simclr", "views", _COLORS, by_kind
    yield kind in ("foveated", "none"), "views", "crop_area eval_crop", by_kind
    yield kind == "none", "views", "size flip_probability", by_kind
    never = "views.color_probability is 0"
    yield not settings["views.color_probability"], "views", "color_strength color_jitter", never

    is_ours = method in METHODS  # A user's own method may read any key.
    yield is_ours and method not in _WITH_TEMPERATURE, "train", "temperature", by_method
    yield method in ("supervised", "mae"), "model", f"head_layers {_HEAD}", by_method
    yield is_ours and not settings["model.head_layers"], "model", _HEAD, "model.head_layers is 0"
    by_backbone = f"model.backbone is {backbone}"
    yield is_ours and backbone != "vit", "model", _VIT, by_backbone
    yield backbone != "convnet", "model", "widths strides", by_backbone
    yield backbone == "convnet", "model", "small_stem", by_backbone

    yield settings["train.steps"], "train", "epochs", "train.steps is set"
    yield not settings["train.clip_norm"], "train", "clip_each", "train.clip_norm is not set"
    by_optimizer = f"optim.name is {optimizer}"
    yield optimizer != "adamw", "optim", "beta2", by_optimizer
    yield optimizer != "lars", "optim", "lr_in_momentum", by_optimizer
    yield settings["train.freeze_encoder"], "optim", "layer_decay", "train.freeze_encoder is true"

    is_published = not settings["data.path"].startswith("/")
    has_val = settings["data.val_path"] or is_published
    yield not has_val, "eval", "every_epochs", "data.val_path is not set"
    yield not settings["eval.enabled"], "eval", "every_epochs bank_size", "eval.enabled is false"
    yield method == "supervised", "eval", "online_probe", by_method
    in_memory = is_published and not settings["data.format"]
    yield in_memory, "data", "stage_dir", f"{settings['data.path']} is kept in memory"
    yield (
        not settings["container.image"],
        "container",
        "runtime binds",
        "container.image is not set",
    )
