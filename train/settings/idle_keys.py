"""The keys that have no effect in a recipe, and why. Nothing here imports torch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hpc.settings.config import Idle
from train.settings.config import METHODS
from train.settings.libraries import VIT_KEYS, library_of

_COLORS = "color_strength color_jitter color_probability gray_probability blur_probability"
_HEAD = "head_norm head_width head_out"
_WITH_TEMPERATURE = ("simclr", "mocov3", "swav", "dino", "dinov2")


def of(settings: dict[str, Any]) -> dict[str, Idle]:
    """`settings` is the whole recipe under dotted keys."""
    return {
        f"{section}.{name}": why
        for is_idle, section, names, why in _rules(settings)
        if is_idle
        for name in names.split()
    }


def _rules(settings: dict[str, Any]) -> Iterator[tuple[object, str, str, Idle]]:
    def by(key: str) -> Idle:
        value = settings[key]
        text = str(value).lower() if isinstance(value, bool) else value
        return Idle(key, "is not set" if value is None else f"is {text}")

    def by_switch(key: str) -> Idle:
        return replace(by(key), is_meant=True)

    kind, by_kind = settings["views.kind"], by("views.kind")
    yield kind != "foveated", "views", "windows fixations max_angle eval_fixations", by_kind
    yield kind != "simclr", "views", _COLORS, by_kind
    yield kind in ("foveated", "none"), "views", "crop_area eval_size eval_crop", by_kind
    yield kind == "none", "views", "size flip_probability", by_switch("views.kind")
    never = by_switch("views.color_probability")
    yield not settings["views.color_probability"], "views", "color_strength color_jitter", never

    method, by_method = settings["train.objective"], by("train.objective")
    is_ours = method in METHODS  # A user's own method may read any key.
    yield is_ours and method not in _WITH_TEMPERATURE, "train", "temperature", by_method
    yield method in ("supervised", "mae", "distill"), "model", f"head_layers {_HEAD}", by_method
    has_no_head = is_ours and not settings["model.head_layers"]
    yield has_no_head, "model", _HEAD, by_switch("model.head_layers")
    library, by_backbone = library_of(settings["model.backbone"]), by("model.backbone")
    assert library
    yield is_ours and not library.takes("vit_width"), "model", VIT_KEYS, by_backbone
    yield not library.takes("widths"), "model", "widths strides", by_backbone
    yield library.takes("widths"), "model", "small_stem", by_backbone

    yield settings["train.steps"], "train", "epochs", by_switch("train.steps")
    yield not settings["train.clip_norm"], "train", "clip_each", by("train.clip_norm")
    yield settings["optim.name"] != "adamw", "optim", "beta2", by("optim.name")
    yield settings["optim.name"] != "lars", "optim", "lr_in_momentum", by("optim.name")
    frozen = by_switch("train.freeze_encoder")
    yield settings["train.freeze_encoder"], "optim", "layer_decay", frozen
    yield settings["train.freeze_encoder"], "train", "last_blocks anchor", frozen

    yield (
        not settings["data.tile_size"],
        "data",
        "tile_resolution tile_min_content",
        by("data.tile_size"),
    )
    is_published = not settings["data.path"].startswith("/")
    has_val = settings["data.val_path"] or settings["data.val_fraction"] or is_published
    yield not (has_val or settings["eval.sets"]), "eval", "every_epochs best", by("data.val_path")
    yield not has_val and method != "supervised", "train", "target", by_method
    yield (
        settings["train.target"] not in ("auto", "multilabel"),
        "train",
        "split_tags",
        by("train.target"),
    )
    yield (
        not settings["eval.enabled"],
        "eval",
        "every_epochs bank_size best",
        by_switch("eval.enabled"),
    )
    yield method == "supervised", "eval", "online_probe", replace(by_method, is_harmless=True)
    in_memory = Idle("data.path", "is kept in memory", is_harmless=True)
    yield is_published and not settings["data.format"], "data", "stage_dir", in_memory
    no_image = replace(by("container.image"), is_harmless=True)
    yield not settings["container.image"], "container", "runtime binds", no_image
