"""An encoder's first weights: finding them among a checkpoint's tensors, and fitting them in."""

import math
import re
from pathlib import Path

import torch
from torch import nn

from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder
from train.checkpoints import saving, weight_files
from train.encoders import released, tokens
from train.encoders.encoder import Weights
from train.encoders.libraries import adapter_for, huggingface, transformer_in
from train.methods import Method, Teacher
from train.settings.model_config import ModelConfig

_PREFERRED = (r"^(model\.)?encoder\.(model\.)?$", r"teacher")
"""Our runs are scored by their student, and DINO's by its teacher."""

_AVOIDED = r"encoder_k|momentum|target|key|ema"
"""MoCo, BYOL and timm have a moving average under such a name, beside the model that they score."""

_POSITIONS = ("pos_embed", "pos_embedding", "position_embeddings")


def read(config: ModelConfig) -> Weights:
    first = config.first_weights
    path = first if isinstance(first, Path) else released.fetch(str(first), adapter_for(str(first)))
    if huggingface.is_a_model(path):
        return huggingface.read(path)
    return saving.read(RunFolder(path))["model"] if path.is_dir() else weight_files.read(path)


def load_into(model: Method, weights: Weights) -> str:
    """Load the encoder, and return words for the log on which part of the checkpoint that was.

    Every weight of the encoder must be there. A classifier, or another head, is left out.
    """
    encoder, config = model.backbone.as_published, model.recipe.model
    parts = _parts(encoder, weights)
    if config.weights_part:
        wanted = f".{config.weights_part.strip('.')}."
        if not (named := {name: part for name, part in parts.items() if wanted in f".{name}"}):
            choices = ", ".join(name.rstrip(".") or "one with no name" for name in parts)
            raise InputError(
                f"model.weights_part is {config.weights_part}. The file has {choices}."
            )
        parts = named
    fitted = {name: _fitted(model, encoder, part) for name, part in parts.items()}
    best, *others = sorted(fitted, key=lambda name: (len(fitted[name][1]), _preference(name)))
    state, problems = fitted[best]
    if problems:
        raise InputError(
            f"model.weights don't fit the model: {problems[0]}.\n"
            f"model.backbone is {config.backbone}. It and its keys must be as in their training."
        )
    encoder.load_state_dict(state)
    for teacher in (each for each in model.modules() if isinstance(each, Teacher)):
        teacher.start_over()
    words = f", from their part {best.rstrip('.')}" if best else ""
    if rivals := [name.rstrip(".") for name in others if not fitted[name][1]]:
        words += f". model.weights_part can choose {' or '.join(rivals)}"
    return words


def _parts(encoder: nn.Module, weights: Weights) -> dict[str, Weights]:
    """Return each part of a checkpoint that begins like the encoder, by the prefix of its names."""
    # torch.compile adds a level, wherever it was applied.
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()}
    first = next(iter(encoder.state_dict()), "")
    children = [name for name, _ in encoder.named_children()]
    # lightly's examples put a model's children in a Sequential, which numbers them.
    numbered = {str(number): name for number, name in enumerate(children)}
    as_numbered = _renamed(first, {name: number for number, name in numbered.items()})
    parts: dict[str, Weights] = {}
    for start, names in ((first, {}), (as_numbered, numbered)):
        for prefix in (
            key.removesuffix(start) for key in weights if f".{key}".endswith(f".{start}")
        ):
            inside = {
                key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)
            }
            parts.setdefault(prefix, {_renamed(key, names): w for key, w in inside.items()})
    # A ResNet's first name is also that of each block's first layer.
    own = encoder.state_dict().keys()
    most = max((len(own & part.keys()) for part in parts.values()), default=0)
    return {name: p for name, p in parts.items() if len(own & p.keys()) == most} or {"": weights}


def _renamed(key: str, names: dict[str, str]) -> str:
    top, dot, rest = key.partition(".")
    return names.get(top, top) + dot + rest


def _preference(prefix: str) -> list[bool]:
    """The lowest is taken."""
    return [
        *(not re.search(word, prefix) for word in _PREFERRED),
        bool(re.search(_AVOIDED, prefix)),
    ]


def _fitted(model: Method, encoder: nn.Module, given: Weights) -> tuple[Weights, list[str]]:
    """Return the encoder's new state, and all that keeps it from fitting."""
    own = encoder.state_dict()
    given = {name: w for name, w in own.items() if name.endswith("num_batches_tracked")} | given
    tops = {name.partition(".")[0] for name in own}
    classifier = f"{model.backbone.classifier}."
    problems = [f"they lack {name}" for name in own if name not in given]
    for name, weight in given.items():
        if name in own and name.endswith(_POSITIONS):
            weight = given[name] = _resampled(model, weight, own[name])
        if name in own and weight.ndim == own[name].ndim == 4:
            weight = given[name] = _for_channels(weight, own[name], model.recipe.views.channels)
        if name in own and weight.shape != own[name].shape:
            problems.append(f"{name} is {list(weight.shape)}, not {list(own[name].shape)}")
        elif name not in own and name.partition(".")[0] in tops:
            problems += [f"they also have {name}"] * (not name.startswith(classifier))
    return {name: given[name] for name in own if name in given}, problems


def _for_channels(given: torch.Tensor, own: torch.Tensor, channels: int) -> torch.Tensor:
    """Adapt a first layer from RGB: sum its three filters for one channel, or repeat them."""
    if not given.shape[1] == 3 != own.shape[1] == channels:
        return given
    if channels == 1:
        return given.float().sum(1, keepdim=True)
    return given.float()[:, torch.arange(channels) % 3] * 3 / channels


def _resampled(model: Method, given: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Bring position embeddings to the grid of `views.size`. Those of special tokens come first."""
    if not given.ndim == own.ndim == 3:
        return given
    special = own.shape[1] - math.isqrt(own.shape[1]) ** 2
    transformer = transformer_in(model.encoder)
    if transformer:
        special = own.shape[1] - transformer.positions.shape[1]
    patches = given.shape[1] - special
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        return given
    antialias = transformer.antialias if transformer else True
    grid = tokens.resampled(given[:, special:].float(), own.shape[1] - special, antialias=antialias)
    return torch.cat([given[:, :special].float(), grid], 1)
