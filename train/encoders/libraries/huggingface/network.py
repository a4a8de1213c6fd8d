"""A model of transformers as an encoder, which takes views of any size to their features."""

import inspect
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hpc.errors import InputError
from train.encoders.libraries.huggingface.families import FAMILIES, TWO_TOWERS, Family
from train.encoders.tokens import Transformer, class_token
from train.settings.model_config import ModelConfig

_ALWAYS_KNOWN = ("vit", "dinov2", "dinov2_with_registers")
"""Their features are the same in runs whose release has no `built_size`."""

_OLDER = Family(("pooled or token",))
"""What every other architecture is in such a run."""


def architecture(published: dict[str, Any], name: object) -> tuple[Any, Any]:
    """Return the class and the config of the vision encoder that a config.json describes."""
    import transformers

    own = {key: x for key, x in published.items() if key not in ("dtype", "torch_dtype")}
    try:
        settings = transformers.AutoConfig.for_model(**own)
        if settings.model_type in TWO_TOWERS:
            settings = settings.vision_config
            settings.dtype = None
        kind = transformers.MODEL_MAPPING[type(settings)]
    except (KeyError, TypeError, ValueError):
        kind = None
    if kind is None or kind.main_input_name != "pixel_values":
        raise InputError(f"{name} is no vision encoder that transformers has built in.")
    return kind, settings


class Network(nn.Module):
    def __init__(self, kind: Any, settings: Any, config: ModelConfig, *, is_older: bool) -> None:
        super().__init__()
        self.name, model_type = config.backbone, settings.model_type
        is_as_before = is_older and model_type not in _ALWAYS_KNOWN and config.features == "auto"
        family = _OLDER if is_as_before else _family_of(settings, config)
        self.features = family.features[0] if config.features == "auto" else config.features
        self.parts_of, self.is_swin = family.parts, model_type == "swin" and not is_as_before
        settings.update(dict(family.settings))
        # ViT's pooler is one more layer on the class token, and few checkpoints have its weights.
        is_optional = "add_pooling_layer" in inspect.signature(kind).parameters
        has_weights = is_optional and hasattr(settings, "pooler_act")
        self.options = {"add_pooling_layer": self.features == "pooled"} if has_weights else {}
        self.model = kind(settings, **self.options)
        self._resamples = "interpolate_pos_encoding" in inspect.signature(kind.forward).parameters

    def forward(self, views: Tensor) -> Tensor:
        if transformer := self.transformer():
            return transformer.features(views)
        if self.is_swin:
            self._restore_shifts()
        outputs = self.model(pixel_values=views, **self.call_options(views.shape[-1]))
        pooled: Tensor | None = getattr(outputs, "pooler_output", None)
        if pooled is not None and self.features.startswith("pooled"):
            return pooled.flatten(1)
        last: Tensor = outputs.last_hidden_state
        if self.features == "mean":
            return last.mean(1) if last.ndim == 3 else last.flatten(2).mean(2)
        if self.features == "pooled" or last.ndim != 3:
            raise InputError(f"{self.name} has no {self.features} output.\nSet model.features.")
        return class_token(last)

    def transformer(self) -> Transformer | None:
        if self.parts_of is None:
            return None
        parts = self.parts_of(self.model)
        if self.features == "mean":
            return replace(parts, pool=lambda tokens: tokens[:, parts.prefix.shape[1] :].mean(1))
        return parts if self.features == "pooled" else replace(parts, pool=class_token)

    def call_options(self, size: int) -> dict[str, bool]:
        """Return what the library's own forward needs for views of this size."""
        settings, options = self.model.config, {}
        if self._resamples and size != getattr(settings, "image_size", size):
            options["interpolate_pos_encoding"] = True
        if self.is_swin:
            last_stride = settings.patch_size * 2 ** (len(settings.depths) - 1)
            if size <= last_stride * (settings.window_size - 1):  # A map is smaller than a window.
                options["always_partition"] = True
        return options

    def _restore_shifts(self) -> None:
        """A Swin block stops shifting for good once it has seen a map that fits in one window."""
        for stage in self.model.encoder.layers:
            for block in list(stage.blocks)[1::2]:
                block.shift_size = self.model.config.window_size // 2


def _family_of(settings: Any, config: ModelConfig) -> Family:
    """Return an architecture's family, once it is sure which features are wanted of it."""
    family = FAMILIES.get(settings.model_type)
    if getattr(settings, "vision_use_head", True) is False:  # A SigLIP without its pooling.
        family = FAMILIES["siglip_vision_model"]._replace(features=("mean",))
    if family is None and config.features == "auto":
        raise InputError(
            f"{config.backbone} is of the type {settings.model_type}, whose features are unknown.\n"
            "Set model.features to pooled (its pooled output), token (its first token) or mean."
        )
    if family and config.features not in ("auto", *family.features):
        raise InputError(
            f"model.features is {config.features}, but {config.backbone} has only "
            f"{' and '.join(family.features)}."
        )
    return family or Family((config.features,))
