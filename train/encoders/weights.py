"""An encoder's first weights: published ones, a file, or another run's."""

import logging
import pickle
from pathlib import Path
from typing import Any

import torch

from hpc.errors import InputError
from hpc.storage import cache, files
from hpc.storage.runfolder import RunFolder
from hpc.storage.single_writer import find_or_make
from train.config import ModelConfig
from train.encoders import checkpoints
from train.encoders.models import Model

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]

_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError)
_PREFIXES = ("", "encoder.", "backbone.", "module.", "module.encoder.", "module.backbone.")


def read(config: ModelConfig) -> Weights:
    import safetensors.torch

    path = config.weights if isinstance(config.weights, Path) else fetch(config)
    state: Any
    try:
        if path.is_dir():
            state = checkpoints.read(RunFolder(path))
        elif path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("model") or state.get("state_dict") or state
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    except (*_DAMAGE, safetensors.SafetensorError):
        raise InputError(
            f"model.weights is {path}, which is damaged, or holds more than tensors.\n"
            "Save a plain state_dict: loading anything else could run code."
        ) from None


def load_into(model: Model, weights: Weights) -> None:
    """Every weight of the encoder must be there. A classifier, or another head, is left out."""
    own = model.encoder.state_dict()
    prefix = max(_PREFIXES, key=lambda each: sum(each + name in weights for name in own))
    given = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
    given = {name: w for name, w in own.items() if name.endswith("num_batches_tracked")} | given
    parts = {name.partition(".")[0] for name in own}
    classifier = f"{model.backbone.classifier}."
    problems = [f"they lack {name}" for name in own if name not in given]
    for name, weight in given.items():
        if name in own and weight.shape != own[name].shape:
            problems.append(f"{name} is {list(weight.shape)}, not {list(own[name].shape)}")
        elif name not in own and name.partition(".")[0] in parts:
            problems += [f"they also have {name}"] * (not name.startswith(classifier))
    if problems:
        raise InputError(
            f"model.weights don't fit the model: {problems[0]}.\n"
            "model.backbone and model.small_stem must be those that they were trained with."
        )
    model.encoder.load_state_dict({name: given[name] for name in own})


def fetch(config: ModelConfig) -> Path:
    """Return the cached file of published weights. A job then needs no internet."""
    wanted = str(config.weights)
    name = wanted if wanted.startswith("timm/") else config.backbone
    if not name.startswith("timm/"):
        name += "." + ("DEFAULT" if wanted.lower() == "pretrained" else wanted.upper())
    path = cache.folder() / "weights" / f"{name.replace('/', '-')}.safetensors"

    def download() -> Path:
        import safetensors.torch

        log.info(f"Fetching the weights {name}.")
        try:
            state = _published(name)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # Each library's HTTP client has its own.
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"model.weights: {name} could not be fetched here: {cause}.\n"
                "Check the name. Without internet, bring the file, and set model.weights to it."
            ) from None
        separate = {name: tensor.contiguous().clone() for name, tensor in state.items()}
        with files.replacing(path) as file:
            file.write(safetensors.torch.save(separate))
        return path

    return find_or_make(path, lambda: path if path.exists() else None, download)


def _published(name: str) -> Weights:
    if name.startswith("timm/"):
        import timm

        network = timm.create_model(name.removeprefix("timm/"), pretrained=True)
        mean = network.pretrained_cfg["mean"]
        if tuple(mean) != timm.data.IMAGENET_DEFAULT_MEAN:
            log.warning(f"{name} learned with the mean {mean}, and our views use ImageNet's.")
        return dict(network.state_dict())
    import torchvision

    backbone, _, version = name.partition(".")
    choices = torchvision.models.get_model_weights(backbone).__members__
    if version not in choices:
        raise LookupError(f"torchvision has {', '.join(choices)}")
    return dict(torchvision.models.get_model(backbone, weights=choices[version]).state_dict())
