"""The vision models of Hugging Face's transformers, and their way back to that library."""

import contextlib
import copy
import inspect
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpc.errors import InputError
from hpc.process import credentials
from hpc.storage import files
from pipelines.config import ViewsConfig
from pipelines.rendering.views import statistics
from train.encoders import released
from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer
from train.encoders.vit import check_patches
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig

# At each retry it logs the address, which may be a mirror's with a password.
logging.getLogger("huggingface_hub.utils._http").addFilter(credentials.hide_in)

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
BICUBIC = 3


class Adapter(Encoder):
    has_folders = True

    def build(self) -> nn.Module:
        release = self.config.release or self.describe(self.config.backbone, self.config)
        return Network(release.config, self.config, self.views)

    @property
    def as_published(self) -> Any:
        return self.module.model

    def build_lines(self, head: nn.Linear | None) -> list[str]:
        kind, settings = type(self.as_published), self.as_published.config
        options = _without_trained_pooler(kind, settings)
        return [
            "import transformers",
            f"config = transformers.AutoConfig.for_model(**{settings.to_diff_dict()!r})",
            f"model = transformers.AutoModel.from_config(config, **{options!r})",
        ]

    def save_folder(self, folder: Path) -> None:
        """Write a folder for AutoModel and AutoImageProcessor."""
        views = self.views
        _quiet()
        folder.mkdir(parents=True, exist_ok=True)
        copy.deepcopy(self.as_published).float().save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # Their library ignores the umask.
            shutil.copymode(folder / CONFIG, weights)
        if not views.pixels.are_photos:  # The library's processors take only photos.
            (folder / PROCESSOR).unlink(missing_ok=True)
            return
        mean, std = ([value / 255 for value in each] for each in statistics(views))
        # Of the library's processors, this one resizes the shorter side and then crops.
        ours = {"image_processor_type": "BitImageProcessor", "resample": BICUBIC}
        ours |= {"size": {"shortest_edge": round(views.size / views.eval_crop)}}
        ours |= {"crop_size": {"height": views.size, "width": views.size}}
        files.write_json(folder / PROCESSOR, ours | {"image_mean": mean, "image_std": std})

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        if getattr(module, "model_type", None) not in ("vit", "dinov2", "dinov2_with_registers"):
            return None
        model, embeddings = module.model, module.model.embeddings
        prefix = embeddings.cls_token + embeddings.position_embeddings[:, :1]
        registers = getattr(embeddings, "register_tokens", None)
        blocks = model.layers if hasattr(model, "layers") else model.encoder.layer
        return Transformer(
            embedding=embeddings.patch_embeddings.projection,
            prefix=prefix if registers is None else torch.cat([prefix, registers], 1),
            positions=embeddings.position_embeddings[:, 1:],
            layers=[embeddings.dropout, *blocks, model.layernorm],
            pool=lambda tokens: tokens[:, 0],
            antialias=registers is not None,
            mask_token=embeddings.mask_token,
        )

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        given = config.first_weights
        is_local = isinstance(given, Path) and is_a_model(given)
        folder = Path(str(given)) if is_local else released.fetch(config.backbone, Adapter)
        processor = json.loads(files.read_or_empty(folder / PROCESSOR) or "{}")
        is_plain = processor.get("do_normalize") is False
        return Release(
            backbone=config.backbone,
            mean=[0.0] if is_plain else processor.get("image_mean", []),
            std=[1.0] if is_plain else processor.get("image_std", []),
            config=files.read_json(folder / CONFIG),
        )

    @classmethod
    def download(cls, name: str, path: Path) -> None:
        found = _files_on_the_hub(name.removeprefix("hf/"))
        partial = path.with_name(f".{path.name}{files.PARTIAL}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for file in found:
            shutil.copyfile(file, partial / file.name)
        partial.rename(path)


class Network(nn.Module):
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


def is_a_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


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


def _files_on_the_hub(repository: str) -> list[Path]:
    """Return all of a model's files from one commit, by way of Hugging Face's own cache.

    They are asked for one by one, because `snapshot_download` lists them with no timeout.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    config = Path(hf_hub_download(repository, CONFIG))
    commit = config.parent.name

    def get(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=commit))

    def if_published(file: str) -> list[Path]:
        """A file that can't be reached is an error. Only the hub can say that there is none."""
        if try_to_load_from_cache(repository, file, revision=commit) is not _CACHED_NO_EXIST:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return [get(file)]
        return []

    found = [config, *if_published(PROCESSOR)]
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if whole := if_published(weights):
            return found + whole
        if index := if_published(f"{weights}.index.json"):
            shards = set(files.read_json(index[0])["weight_map"].values())
            return [*found, *index, *map(get, sorted(shards))]
    raise LookupError("it has no weights for transformers")


def _without_trained_pooler(kind: type, settings: Any) -> dict[str, bool]:
    """ViT's pooler is one more layer on the class token, and few checkpoints have its weights."""
    optional = "add_pooling_layer" in inspect.signature(kind).parameters
    return {"add_pooling_layer": False} if optional and hasattr(settings, "pooler_act") else {}


def _quiet() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
