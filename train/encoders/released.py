"""Released models: fetching them once, and what a run takes over from one besides its weights."""

import contextlib
import json
import logging
import shutil
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.process import credentials
from hpc.settings.config import RunConfig
from hpc.storage import cache, download, files
from hpc.storage.runfolder import RunFolder
from hpc.storage.single_writer import find_or_make
from pipelines.config import ViewsConfig
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)
# At each retry it logs the address, which may be a mirror's with a password.
logging.getLogger("huggingface_hub.utils._http").addFilter(credentials.hide_in)

FORMAT_VERSION = 1
PROCESSOR = "preprocessor_config.json"


@dataclass(frozen=True, kw_only=True)
class Release:
    """The run folder keeps this, so that a run needs neither the cache nor the network later."""

    format_version: int = FORMAT_VERSION
    backbone: str
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    """A Hugging Face model's config.json."""


def describe(model: ModelConfig, run: RunConfig) -> Release:
    """A run that goes on keeps its own record, and a run that starts from another takes that's."""
    first = RunFolder(model.weights).as_trained().path if isinstance(model.weights, Path) else None
    sources = [run.dir, first]
    for folder in (RunFolder(path) for path in sources if path and RunFolder(path).saved_steps()):
        kept = files.read_versioned(folder.release, FORMAT_VERSION)
        if not kept and not model.backbone.startswith("hf/"):  # It has used ImageNet's statistics.
            return Release(backbone=model.backbone)
        if kept.get("backbone") == model.backbone:
            return files.to_dataclass(Release, kept)
    if model.backbone.startswith("hf/"):
        return _of_huggingface(model)
    named = [
        name for name in (model.first_weights, model.backbone) if _is_timms_release(name, model)
    ]
    if not named:
        return Release(backbone=model.backbone)
    import timm

    with _fetching(str(named[0])):
        published = timm.models.get_pretrained_cfg(str(named[0])[5:], allow_unregistered=False)
    return Release(backbone=model.backbone, mean=list(published.mean), std=list(published.std))


def views_of(recipe: TrainingRecipe) -> ViewsConfig:
    """Return the recipe's views, with the released model's mean and deviation unless it has own.

    Those are for photos. What was measured is in `views.pixels`, and comes before them.
    """
    release, views = describe(recipe.model, recipe.run), recipe.views
    mean, std = (
        own if views.pixels.are_photos and own and own != "auto" else (*published,)
        for own, published in ((views.mean, release.mean), (views.std, release.std))
    )
    return replace(views, mean=mean, std=std)


def record(folder: RunFolder, recipe: TrainingRecipe) -> None:
    views = views_of(recipe)
    release = replace(
        describe(recipe.model, recipe.run),
        mean=list(map(float, views.mean)),
        std=list(map(float, views.std)),
    )
    files.write_json(folder.release, asdict(release))


def fetch(name: str) -> Path:
    """Return the cached file or folder of published weights. A job then needs no internet."""
    on_hub = name.startswith("hf/")
    stem = name.replace("/", "--") if on_hub else f"{name.replace('/', '-')}.safetensors"
    path = cache.folder() / "weights" / stem

    def make() -> Path:
        log.info(f"Fetching the weights {name}.")
        (_download_folder if on_hub else _download_weights)(name, path)
        return path

    return find_or_make(path, lambda: path if path.exists() else None, make)


def _is_timms_release(name: object, model: ModelConfig) -> bool:
    return str(name).startswith("timm/") and (name == model.first_weights or "." in str(name))


def _of_huggingface(model: ModelConfig) -> Release:
    given = model.first_weights
    is_local = isinstance(given, Path) and (given / "config.json").is_file()
    folder = Path(str(given)) if is_local else fetch(model.backbone)
    processor = json.loads(files.read_or_empty(folder / PROCESSOR) or "{}")
    is_plain = processor.get("do_normalize") is False
    return Release(
        backbone=model.backbone,
        mean=[0.0] if is_plain else processor.get("image_mean", []),
        std=[1.0] if is_plain else processor.get("image_std", []),
        config=files.read_json(folder / "config.json"),
    )


def _download_folder(name: str, path: Path) -> None:
    with _fetching(name):
        found = _files_on_the_hub(name.removeprefix("hf/"))
    partial = path.with_name(f".{path.name}{files.PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for file in found:
        shutil.copyfile(file, partial / file.name)
    partial.rename(path)


def _files_on_the_hub(repository: str) -> list[Path]:
    """Return all of a model's files from one commit, by way of Hugging Face's own cache.

    They are asked for one by one, because `snapshot_download` lists them with no timeout.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    config = Path(hf_hub_download(repository, "config.json"))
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


def _download_weights(name: str, path: Path) -> None:
    import safetensors.torch

    with _fetching(name):
        state = _published_model(name).state_dict()
    with files.replacing(path) as file:
        file.write(
            safetensors.torch.save({key: x.contiguous().clone() for key, x in state.items()})
        )


def _published_model(name: str) -> Any:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True)
    import torchvision

    backbone, _, version = name.partition(".")
    choices = torchvision.models.get_model_weights(backbone).__members__
    if version not in choices:
        raise LookupError(f"torchvision has {', '.join(choices)}")
    return torchvision.models.get_model(backbone, weights=choices[version])


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(download.SILENCE_S)  # torchvision's downloads have no timeout.
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # Each library's HTTP client has its own.
        raise InputError(
            f"{name} could not be fetched here: {credentials.cause_of(error.__cause__ or error)}.\n"
            "Check the name, and HF_TOKEN if the model is gated or private. Without internet, "
            "bring its files, and set model.weights to them."
        ) from None
    finally:
        socket.setdefaulttimeout(before)
