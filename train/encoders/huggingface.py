"""A vision model of Hugging Face's transformers as an encoder, and its way back to that library."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpc.errors import InputError
from hpc.storage import files
from pipelines.config import ViewsConfig
from pipelines.rendering.views import statistics
from train.encoders.released import PROCESSOR
from train.encoders.vit import check_patches
from train.settings.model_config import ModelConfig

BICUBIC = 3


class Encoder(nn.Module):
    """Its features are the class token, or the pooled output of a model that has no such token."""

    def __init__(self, published: dict[str, Any], config: ModelConfig, views: ViewsConfig) -> None:
        import transformers

        super().__init__()
        own = {key: x for key, x in published.items() if key not in ("dtype", "torch_dtype")}
        self.model_type = own.get("model_type")
        try:
            settings = transformers.AutoConfig.for_model(**own)
            kind = transformers.MODEL_MAPPING[type(settings)]
        except (KeyError, TypeError, ValueError):
            kind = None
        if kind is None or kind.main_input_name != "pixel_values":
            raise InputError(
                f"{config.backbone} is no vision encoder that transformers has built in."
            )
        if hasattr(settings, "image_size"):
            settings.image_size = views.size
        if hasattr(settings, "num_channels"):
            settings.num_channels = views.channels
        if isinstance(getattr(settings, "patch_size", None), int):
            check_patches(views.size, settings.patch_size, "views.size")
        if config.drop_path:
            if not hasattr(settings, "drop_path_rate"):
                raise InputError(f"model.drop_path is set, but {config.backbone} has no drop-path.")
            settings.drop_path_rate = config.drop_path
        self.model = kind(settings, **_without_trained_pooler(kind, settings))

    def forward(self, views: Tensor) -> Tensor:
        outputs = self.model(pixel_values=views)
        pooled = getattr(outputs, "pooler_output", None)
        features: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features

    def save(self, folder: Path, views: ViewsConfig) -> None:
        """Write a folder for AutoModel and AutoImageProcessor."""
        _quiet()
        folder.mkdir(parents=True, exist_ok=True)
        copy.deepcopy(self.model).float().save_pretrained(folder)
        if not views.pixels.are_photos:  # The library's processors take only photos.
            (folder / PROCESSOR).unlink(missing_ok=True)
            return
        mean, std = ([value / 255 for value in each] for each in statistics(views))
        # Of the library's processors, this one resizes the shorter side and then crops.
        ours = {"image_processor_type": "BitImageProcessor", "resample": BICUBIC}
        ours |= {"size": {"shortest_edge": round(views.size / views.eval_crop)}}
        ours |= {"crop_size": {"height": views.size, "width": views.size}}
        files.write_json(folder / PROCESSOR, ours | {"image_mean": mean, "image_std": std})

    def build_lines(self) -> list[str]:
        kind, settings = type(self.model), self.model.config
        options = _without_trained_pooler(kind, settings)
        return [
            "import transformers",
            f"config = transformers.AutoConfig.for_model(**{settings.to_diff_dict()!r})",
            f"model = transformers.AutoModel.from_config(config, **{options!r})",
        ]


def unwrapped(encoder: nn.Module) -> nn.Module:
    """Return the module whose weights have their own library's names."""
    return encoder.model if isinstance(encoder, Encoder) else encoder


def read(folder: Path) -> dict[str, Tensor]:
    """Return the weights in a model's folder, under the names that this transformers gives them."""
    import transformers

    _quiet()
    try:
        with torch.random.fork_rng([]):
            model, found = transformers.AutoModel.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # A damaged file raises whatever its format's reader has.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers can't load {folder}: {cause}") from None
    # The library fills in what the files lack with random values.
    return {name: x for name, x in model.state_dict().items() if name not in found["missing_keys"]}


def _without_trained_pooler(kind: type, settings: Any) -> dict[str, bool]:
    """ViT's pooler is one more layer on the class token, and few checkpoints have its weights."""
    optional = "add_pooling_layer" in inspect.signature(kind).parameters
    return {"add_pooling_layer": False} if optional and hasattr(settings, "pooler_act") else {}


def _quiet() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
