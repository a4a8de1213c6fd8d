"""Writing an encoder as a file that needs no code of ours."""

import json
import os
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hpc.errors import InputError
from hpc.settings.schema import flatten
from hpc.storage import files
from pipelines.config import ViewsConfig
from pipelines.decoding import conversion
from pipelines.rendering import views
from train.checkpoints import onnx_file
from train.data.privacy import Privacy
from train.data.settling import description_of
from train.methods import Method
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig
from train.settings.recipe import TrainingRecipe

FORMAT_VERSION = 1
SUFFIXES = (".pt", ".pth", ".safetensors", ".onnx")


def write(
    out: Path, recipe: TrainingRecipe, model: Method, step: int, *, classifier: bool = False,
    checkpoint: Path | None = None,
) -> Path:  # fmt: skip
    """Write the weights, and beside them a JSON file on how to use them. Return that.

    A Hugging Face model can also be written as the folder that its library loads.
    """
    state = dict(model.backbone.as_published.state_dict())
    if classifier and not (model.classifies and out.suffix.lower() == ".onnx"):
        if not (model.classifies and model.backbone.classifier):
            raise InputError("--classifier needs a supervised run of a torchvision or timm model.")
        state |= model.get_submodule("head").state_dict(prefix=f"{model.backbone.classifier}.")
    state = {name: _plain(tensor) for name, tensor in state.items()}
    about = _description(recipe, model, step, classifier=classifier)
    if model.backbone.has_folders and out.suffix.lower() not in SUFFIXES:
        model.backbone.save_folder(out)
    elif out.suffix.lower() == ".onnx":
        head = [model.get_submodule("head")] * classifier
        with files.replacing(out) as file:
            onnx_file.write(
                file, nn.Sequential(model.encoder, *head), recipe.views.scored.shape, about
            )
    elif out.suffix.lower() == ".safetensors":
        import safetensors.torch

        uses = Counter(x.untyped_storage() for x in state.values())  # Some weights may be tied.
        apart = {
            name: x.clone() if uses[x.untyped_storage()] > 1 else x for name, x in state.items()
        }
        with files.replacing(out) as file:
            file.write(safetensors.torch.save(apart, {"simclr-hpc": json.dumps(about)}))
    else:
        with files.replacing(out) as file:
            torch.save(state, file)
    beside = description_of(out)
    if checkpoint:
        name = os.path.relpath(checkpoint.resolve(), beside.parent.resolve())
        about["made_from"] = {
            "checkpoint": Privacy.of(recipe.run.dir).name(name),
            "times": _times(checkpoint, out),
        }
    files.write_json(beside, about)
    return beside


def is_a_description(file: Path) -> bool:
    return {"format_version", "backbone", "preprocessing"} <= set(json.loads(file.read_bytes()))


def can_be_made_again(out: Path) -> bool:
    """Whether an export is as it was written, and the checkpoint that it came from is too."""
    if out.is_dir() and not any(out.iterdir()):
        return True
    beside = description_of(out)
    made_from = json.loads(beside.read_bytes())["made_from"]
    return bool(made_from["times"] == _times(beside.parent / made_from["checkpoint"], out))


def _times(checkpoint: Path, out: Path) -> list[int]:
    weights = sorted(out.glob("*.safetensors")) if out.is_dir() else [out]
    return [file.stat().st_mtime_ns for file in (checkpoint, *weights)]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", dtype).contiguous()


def _description(
    recipe: TrainingRecipe, model: Method, step: int, *, classifier: bool
) -> dict[str, Any]:
    privacy, targets = Privacy.of(recipe.run.dir), recipe.train.targets
    targets = replace(targets, names=tuple(privacy.classes(targets.names)))
    head: Any = model.get_submodule("head") if classifier else None
    return {
        "format_version": FORMAT_VERSION,
        "backbone": recipe.model.backbone,
        "step": step,
        "network": model.network,
        "features": model.width,
        "classes": privacy.classes(model.classes) if classifier else None,
        "build": model.backbone.build_lines(head),
        "preprocessing": _preprocessing(recipe.views.scored),
        "recipe": _settings_of_the_encoder(recipe),
        "release": _passed_on(recipe.model),
        "pixels": asdict(recipe.views.pixels),
        **({"targets": asdict(targets)} if classifier and targets.names else {}),
    }


def _passed_on(config: ModelConfig) -> dict[str, Any]:
    """A Hugging Face model's configuration comes with its name or its folder."""
    release = asdict(config.release or Release(backbone=config.backbone))
    keys = [*Release.SIZES, *["config"] * (not config.library.has_a_config)]
    return {key: release[key] for key in keys}


def _settings_of_the_encoder(recipe: TrainingRecipe) -> dict[str, Any]:
    """Return the keys under which `embed` and `evaluate` build the encoder again."""
    own = ("model.", "data.channel", "data.range", "data.nodata")
    views = "kind size eval_size eval_crop windows eval_fixations mean std"
    scored = recipe.views.scored
    settings = flatten(recipe) | {
        "views.eval_size": scored.eval_size,
        "views.eval_crop": scored.eval_crop,
    }
    kept = {
        key: value
        for key, value in settings.items()
        if key.startswith(own) or key.removeprefix("views.") in views.split()
        if not key.startswith(("model.weights", "model.head_"))
    }
    return kept | ({} if recipe.views.kind == "foveated" else {"views.count": 2})


def _preprocessing(config: ViewsConfig) -> dict[str, Any]:
    pixels = config.pixels
    steps: dict[str, Any] = {"size": config.size}
    if config.kind == "foveated":
        steps["windows"] = config.windows
    elif config.kind == "none":
        steps = {"shape": pixels.shape, "channel_axis": conversion.channel_axis(pixels)}
    else:
        crop = None if config.eval_crop == "whole" else config.eval_crop
        steps |= {"center_crop": crop, "interpolation": "bicubic"}
    if pixels.are_photos:
        mean, std = ([round(x / 255, 8) for x in each] for each in views.statistics(config))
        return steps | {"mean": mean, "std": std}
    if pixels.per_image:  # Each image's channels have these percentiles of their own as the range.
        steps["range_percentiles"] = [conversion.TAIL_PERCENT, 100 - conversion.TAIL_PERCENT]
    return steps | {
        "channels": pixels.channels or list(range(pixels.bands)),
        "range": "each" if pixels.per_image else pixels.range or [(0, 1)] * pixels.count,
        "clip": pixels.clips,
        "limits": pixels.limits or None,
        "nodata": pixels.nodata,
        "mean": pixels.mean or [0] * pixels.count,
        "std": pixels.std or [1] * pixels.count,
        "formula": "((value - range[0]) / (range[1] - range[0]) - mean) / std, and 0 for no data",
    }
