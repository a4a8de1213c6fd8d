"""An encoder's first weights: finding them among a checkpoint's tensors, and fitting them in."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from hpc.errors import InputError
from hpc.storage import checkpoint_files
from hpc.storage.runfolder import RunFolder
from train.checkpoints import layouts, loading, weight_files
from train.distributed.world import World
from train.encoders import released, tokens, vit
from train.encoders.encoder import Weights
from train.encoders.libraries import adapter_for, huggingface, transformer_in
from train.methods import Method
from train.methods.dinov2 import Dinov2
from train.methods.distill import Distill
from train.settings.model_config import ModelConfig

_PREFERRED = (r"^(model\.)?encoder\.(model\.)?$", r"teacher", r"^target_encoder\.module\.$")
"""DINO is scored by its teacher, and I-JEPA by its target. `read` chooses for our own runs."""

_AVOIDED = r"encoder_k|momentum|target|key|ema|gram"
"""MoCo, BYOL and timm have a moving average under such a name, beside the model that they score."""

_NEVER_TRAINED = ("fixed_teacher.", "_anchor.")
"""In a checkpoint of ours, these are other models than the run's own."""

_POSITIONS = ("pos_embed", "pos_embedding", "position_embeddings", "position_embedding.weight")
_PERIODS = "rope_embed.periods"

_MOST_NAMED = 8
"""The log names so many of the parts that were left out."""


@dataclass(frozen=True)
class _Fit:
    state: Weights
    """The encoder's new state."""

    problems: list[str]
    """All that keeps it from fitting, with the first of each kind at the front."""

    left_out: list[str]


def read(config: ModelConfig, network: str = "auto", world: World | None = None) -> Weights:
    """`network` is `eval.network`, which chooses between the encoders of one of our runs. With a
    `world`, all its ranks call this, and only rank 0 downloads."""
    path = _path_of(config) if not world or world.rank == 0 else Path()
    path = world.from_rank_zero(path) if world else path
    if huggingface.is_a_model(path):
        return huggingface.read(path)
    is_a_run = path.is_dir() and not checkpoint_files.is_in_parts(path)
    if run := (RunFolder(path), None) if is_a_run else RunFolder.holding(path):
        state = loading.read(run[0], run[1], world)
    elif path.is_dir():
        state = loading.read_copy(path)
    else:
        return weight_files.read(path)
    weights = {name: x for name, x in state["model"].items() if not name.startswith(_NEVER_TRAINED)}
    # An older checkpoint does not say what was scored. Only DINO's and DINOv2's have a centre.
    scored = state.get("network", "teacher" if "centre" in weights else "student")
    has_a_teacher = any(".encoder." in name for name in weights if not name.startswith("encoder."))
    is_teacher = has_a_teacher and (scored if network == "auto" else network) == "teacher"
    if is_teacher and not config.weights_part:
        return {name: each for name, each in weights.items() if not name.startswith("encoder.")}
    return weights


def give_first_weights(method: Method, world: World | None = None) -> list[str]:
    """Load a new run's encoder and the teacher that it distils. Return lines for the log."""
    recipe, said = method.recipe, []

    def found(config: ModelConfig, network: str) -> Weights:
        if not world or recipe.train.is_sharded:  # Each rank maps the file, and so holds none.
            return read(config, network, world)
        return world.from_rank_zero(read(config, network) if world.rank == 0 else {})

    if recipe.model.first_weights:
        part = load_into(method, found(recipe.model, recipe.eval.network))
        said.append(f"Starting from the weights {recipe.model.first_weights}{part}.")
    if isinstance(method, Distill) and (teacher := recipe.teacher):
        config = replace(teacher.model, weights=teacher.run) if teacher.run else teacher.model
        part = load_into(method.fixed_teacher, found(config, teacher.network))
        size = method.fixed_teacher.recipe.views.size
        said.append(f"The teacher sees {size} px, and has the weights {teacher.name}{part}.")
    return said


def _path_of(config: ModelConfig) -> Path:
    first = config.first_weights
    return first if isinstance(first, Path) else released.fetch(str(first), adapter_for(str(first)))


def load_into(model: Method, weights: Weights) -> str:
    """Load the encoder, and return words for the log on which part of the checkpoint that was.

    The checkpoint's encoder and the backbone must have the same tensors. What is known to be no
    part of an encoder, such as a classifier, is left out.
    """
    encoder, config = model.backbone.as_published, model.recipe.model
    # torch.compile adds a level, wherever it was applied.
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()}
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
    best, *others = sorted(fitted, key=lambda name: (len(fitted[name].problems), _preference(name)))
    if problems := fitted[best].problems:
        raise InputError(
            f"model.weights don't fit the model: {', and '.join(problems[:2])}."
            f"{layouts.advice(weights, encoder.state_dict())}\n"
            f"model.backbone is {config.backbone}. It and its keys must be as in their training."
        )
    _check_the_activation(model, weights)
    encoder.load_state_dict(fitted[best].state)
    rivals = [name for name in others if not fitted[name].problems]
    left_out = [*fitted[best].left_out, *_beside(best, weights, rivals)]
    if _load_the_mask_token(model, parts[best], weights):
        left_out = [name for name in left_out if name != "mask_token"]
    model.start_over()
    return _words(best, rivals, list(dict.fromkeys(left_out)))


def _words(part: str, rivals: list[str], left_out: list[str]) -> str:
    words = f", from their part {part.rstrip('.')}" if part else ""
    if left_out:
        words += f". Left out: {', '.join(left_out[:_MOST_NAMED])}"
    if len(left_out) > _MOST_NAMED:
        words += f" and {len(left_out) - _MOST_NAMED} more"
    if rivals:
        words += f". model.weights_part can choose {' or '.join(n.rstrip('.') for n in rivals)}"
    return words


def _beside(prefix: str, weights: Weights, rivals: list[str]) -> list[str]:
    """Return what a checkpoint holds outside of its encoders, by the first name that differs."""
    levels = prefix.split(".")
    return [
        next((word for word, own in zip(key.split("."), levels, strict=False) if word != own), key)
        for key in weights
        if not key.startswith((prefix, *rivals))
    ]


def _check_the_activation(model: Method, weights: Weights) -> None:
    """Only OpenAI's files have this tensor, and no shape tells their activation from GELU."""
    kinds = {type(layer).__name__ for layer in model.encoder.modules()}
    if "input_resolution" in weights and not any("QuickGELU" in kind for kind in kinds):
        raise InputError(
            f"model.weights are OpenAI's CLIP, which has QuickGELU. model.backbone is "
            f"{model.recipe.model.backbone}, which has not: use timm/vit_*_clip_quickgelu_*."
        )


def _load_the_mask_token(model: Method, part: Weights, weights: Weights) -> bool:
    """DINOv2 keeps the token itself if the backbone has none. MAE's token is its decoder's."""
    own = getattr(model, "mask_token", None)
    if own is None or not isinstance(model, Dinov2) or any("decoder" in name for name in part):
        return False
    # In our own checkpoints of DINOv2, the token is beside the encoder.
    inside = weights if weights.keys() & {"patch_centre", "model.patch_centre"} else part
    found = [w for name, w in inside.items() if name.rpartition(".")[2] == "mask_token"]
    if not found or found[0].numel() != own.numel():
        return False
    own.data.copy_(found[0].reshape(own.shape))
    return True


def _parts(encoder: nn.Module, weights: Weights) -> dict[str, Weights]:
    """Return each part of a checkpoint that begins like the encoder, by the prefix of its names."""
    own = encoder.state_dict()
    first = next(iter(own), "")
    children = [name for name, _ in encoder.named_children()]
    # lightly's examples put a model's children in a Sequential, which numbers them.
    numbered = {str(number): name for number, name in enumerate(children)}
    as_numbered = _renamed(first, {name: number for number, name in numbered.items()})
    parts: dict[str, Weights] = {}
    starts = {as_numbered: numbered}
    starts |= {name: {} for name in (first, *layouts.FIRST_NAMES)}
    for start, names in starts.items():
        for prefix in (
            key.removesuffix(start) for key in weights if f".{key}".endswith(f".{start}")
        ):
            inside = {
                key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)
            }
            parts.setdefault(prefix, {_renamed(key, names): w for key, w in inside.items()})
    # A ResNet's first name is also that of each block's first layer.
    shared = {name: len(own.keys() & layouts.renamed(p, own)) for name, p in parts.items()}
    most = max(shared.values(), default=0)
    parts = {name: part for name, part in parts.items() if shared[name] == most}
    # One encoder may hold another, such as its moving average.
    for outer, inner in itertools.permutations(parts, 2):
        if inner.startswith(outer):
            held = inner.removeprefix(outer)
            parts[outer] = {key: w for key, w in parts[outer].items() if not key.startswith(held)}
    return parts or {"": weights}


def _renamed(key: str, names: dict[str, str]) -> str:
    top, dot, rest = key.partition(".")
    return names.get(top, top) + dot + rest


def _preference(prefix: str) -> list[bool]:
    """The lowest is taken."""
    return [
        *(not re.search(word, prefix) for word in _PREFERRED),
        bool(re.search(_AVOIDED, prefix)),
    ]


def _fitted(model: Method, encoder: nn.Module, given: Weights) -> _Fit:
    own = encoder.state_dict()
    given = _with_positions_as_in(own, model, layouts.in_timms_names(given, own))
    periods = None if _PERIODS in own else given.pop(_PERIODS, None)
    other_periods = _check_the_periods(model, periods)
    left_out, classifier = [], model.backbone.classifier
    first_layer = next((weight for weight in own.values() if weight.ndim == 4), None)
    for name, weight in list(given.items()):
        like = own.get(name, first_layer)  # transformers may have renamed the first layer.
        if name not in own and (part := layouts.part_left_out(name, own, classifier)):
            left_out.append(part)
            del given[name]
        elif name in own and name.endswith(_POSITIONS):
            given[name] = _resampled(model, weight, own[name])
        elif like is not None and weight.ndim == like.ndim == 4:
            given[name] = _for_channels(weight, like, model.recipe.views.channels)
    # transformers keeps only tensors of the right shapes, so it comes after the fitting.
    if hasattr(encoder, "base_model_prefix") and given.keys() & own and given.keys() - own:
        given = layouts.in_transformers_names(given, encoder)
    given = {name: w for name, w in own.items() if name.endswith("num_batches_tracked")} | given
    lacking = [f"they lack {name}" for name in own if name not in given]
    spare = [f"they also have {name}" for name in given if name not in own]
    misshapen = [
        f"{name} is {list(weight.shape)}, not {list(own[name].shape)}"
        for name, weight in given.items()
        if name in own and weight.shape != own[name].shape
    ]
    in_turn = itertools.chain(*itertools.zip_longest(lacking, spare, misshapen, other_periods))
    return _Fit(given, [problem for problem in in_turn if problem], left_out)


def _check_the_periods(model: Method, periods: torch.Tensor | None) -> list[str]:
    """A backbone computes its own rotary periods. DINOv3 saves them, at times rounded to bf16."""
    if periods is None:
        return []
    own = [w for name, w in model.encoder.named_buffers() if name.endswith("periods")]
    if isinstance(model.encoder, vit.Vit):
        count = model.encoder.shape.width // model.encoder.shape.heads // 4
        own = [vit.ROTARY_BASE ** (torch.arange(count) / count)]
    alike = (each.float().cpu() for each in own if each.shape == periods.shape)
    if any(torch.allclose(each, periods.float().cpu(), rtol=0.02) for each in alike):
        return []
    return [f"their {_PERIODS} are for other heads or other rotary positions"]


def _for_channels(given: torch.Tensor, own: torch.Tensor, channels: int) -> torch.Tensor:
    """Adapt a first layer from RGB: sum its three filters for one channel, or repeat them."""
    if not given.shape[1] == 3 != own.shape[1] == channels:
        return given
    if channels == 1:
        return given.float().sum(1, keepdim=True)
    return given.float()[:, torch.arange(channels) % 3] * 3 / channels


def _special_rows(model: Method, own: torch.Tensor) -> int:
    """Return how many of the backbone's positions are for special tokens. They come first."""
    rows, transformer = own.shape[-2], transformer_in(model.encoder)
    return rows - (transformer.positions.shape[1] if transformer else math.isqrt(rows) ** 2)


def _is_a_grid(patches: int) -> bool:
    return patches > 0 and math.isqrt(patches) ** 2 == patches


def _with_positions_as_in(own: Weights, model: Method, given: Weights) -> Weights:
    """Add the positions of the class token and the registers to those tokens, if the backbone has
    rows for other tokens than the file has. The sums, and so the features, stay the same."""
    if not all("pos_embed" in each and each["pos_embed"].ndim == 3 for each in (own, given)):
        return given
    positions, wanted = given["pos_embed"], _special_rows(model, own["pos_embed"])
    names = [name for name in ("cls_token", "reg_token") if name in given]
    if any(given[name].ndim != 3 or given[name].shape[2] != positions.shape[2] for name in names):
        return given
    counts = [given[name].shape[1] for name in names]
    choices = (wanted, sum(counts[:1]), sum(counts), 0)
    rows = next((each for each in choices if _is_a_grid(positions.shape[1] - each)), wanted)
    if rows == wanted or wanted > sum(counts):
        return given
    special = F.pad(positions[:, :rows].double(), (0, 0, 0, sum(counts) - rows)).split(counts, 1)
    placed = {name: given[name] + each for name, each in zip(names, special, strict=True)}
    return given | placed | {"pos_embed": F.pad(positions[:, rows:], (0, 0, wanted, 0))}


def _resampled(model: Method, given: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Bring position embeddings to the backbone's grid."""
    if given.ndim == own.ndim == 2:
        return _resampled(model, given[None], own[None])[0]
    if given.shape == own.shape or not given.ndim == own.ndim == 3:
        return given
    special, transformer = _special_rows(model, own), transformer_in(model.encoder)
    if not _is_a_grid(given.shape[1] - special):
        return given
    antialias = transformer.antialias if transformer else True
    grid = tokens.resampled(given[:, special:].float(), own.shape[1] - special, antialias=antialias)
    return torch.cat([given[:, :special].float(), grid], 1)
