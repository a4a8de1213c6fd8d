"""The vision models of Hugging Face's transformers, and their way back to that library."""

import copy
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from hpc.errors import InputError
from hpc.storage import files
from pipelines.rendering.views import statistics
from train.encoders import released
from train.encoders.encoder import Encoder
from train.encoders.libraries.huggingface import folders
from train.encoders.libraries.huggingface.folders import CONFIG, PROCESSOR, is_a_model, read
from train.encoders.libraries.huggingface.network import Network, architecture
from train.encoders.tokens import Transformer
from train.encoders.vit import check_patches
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig

__all__ = ["PROCESSOR", "Adapter", "is_a_model", "read"]

BICUBIC = 3
USUAL_SIZE = 224


class Adapter(Encoder):
    has_folders = True
    module: Network

    def build(self) -> nn.Module:
        config, views = self.config, self.views
        release = config.release or self.describe(config.backbone, config)
        kind, settings = architecture(release.config, config.backbone)
        size = release.built_size or views.size
        own_size = getattr(settings, "image_size", None)
        if isinstance(own_size, int) or (own_size and not release.built_size):
            settings.image_size = size
        if hasattr(settings, "num_channels"):
            settings.num_channels = views.channels
        if isinstance(getattr(settings, "patch_size", None), int) and views.size != own_size:
            check_patches(views.size, settings.patch_size, "views.size")
        if config.drop_path:
            if not hasattr(settings, "drop_path_rate"):
                raise InputError(f"model.drop_path is set, but {config.backbone} has no drop-path.")
            settings.drop_path_rate = config.drop_path
        return Network(kind, settings, config, is_older=not release.built_size)

    @property
    def as_published(self) -> Any:
        return self.module.model

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        settings = self.as_published.config
        lines = [
            "import transformers",
            f"config = transformers.AutoConfig.for_model(**{settings.to_diff_dict()!r})",
            f"model = transformers.AutoModel.from_config(config, **{self.module.options!r})",
        ]
        if options := self.module.call_options(self.views.scored.size):
            call = f"model.forward = functools.partial(model.forward, **{options!r})"
            return ["import functools", *lines, call]
        return lines

    def save_folder(self, folder: Path) -> None:
        """Write a folder for AutoModel and AutoImageProcessor."""
        views = self.views.scored
        folders.quiet()
        folder.mkdir(parents=True, exist_ok=True)
        copy.deepcopy(self.as_published).float().save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # Their library ignores the umask.
            shutil.copymode(folder / CONFIG, weights)
        if not views.pixels.are_photos:  # The library's processors take only photos.
            (folder / PROCESSOR).unlink(missing_ok=True)
            return
        mean, std = ([value / 255 for value in each] for each in statistics(views))
        square = {"height": views.size, "width": views.size}
        ours = {"image_processor_type": "ViTImageProcessor", "size": square, "resample": BICUBIC}
        if isinstance(views.eval_crop, float | int):
            # Of the library's processors, this one resizes the shorter side and then crops.
            ours |= {"image_processor_type": "BitImageProcessor", "crop_size": square}
            ours |= {"size": {"shortest_edge": round(views.size / views.eval_crop)}}
        files.write_json(folder / PROCESSOR, ours | {"image_mean": mean, "image_std": std})

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        return module.transformer() if isinstance(module, Network) else None

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        given = config.first_weights
        is_local = isinstance(given, Path) and is_a_model(given)
        folder = Path(str(given)) if is_local else released.fetch(config.backbone, Adapter)
        published, processor = files.read_json(folder / CONFIG), folders.processor_in(folder)
        own_size = getattr(architecture(published, config.backbone)[1], "image_size", None)
        own_size = own_size if isinstance(own_size, int) else None
        size, crop = folders.view_of(processor)
        is_plain = processor.get("do_normalize") is False
        return Release(
            backbone=config.backbone,
            mean=[0.0] if is_plain else processor.get("image_mean", []),
            std=[1.0] if is_plain else processor.get("image_std", []),
            size=size or own_size,
            crop=crop,
            built_size=own_size or size or USUAL_SIZE,
            config=published,
        )

    @classmethod
    def download(cls, name: str, path: Path) -> None:
        found = folders.files_on_the_hub(name.removeprefix("hf/"))
        partial = path.with_name(f".{path.name}{files.PARTIAL}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for file in found:
            shutil.copyfile(file, partial / file.name)
        partial.rename(path)
