"""What a model's name may mean: a run, a released model, an export or a recipe."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc.errors import InputError
from hpc.settings import recipe, yaml_reader
from hpc.storage import checkpoint_files, files
from hpc.storage.runfolder import RunFolder, Step
from train.data import facts
from train.settings.libraries import hub_hint, library_of
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True)
class Model:
    name: str
    settings: TrainingRecipe
    folder: RunFolder | None = None
    """Without a run, the weights are those that the recipe would start from."""

    step: int | None = None
    """The run's checkpoint. None is the newest."""

    @property
    def paths(self) -> list[Path]:
        """What a job must be able to read."""
        return (
            [self.folder.path]
            if self.folder
            else [*filter(Path.exists, [Path(self.name).absolute().parent])]
        )


def named(name: str, overrides: list[str], step: Step = None) -> Model:
    path, given = Path(name), yaml_reader.from_overrides(overrides, TrainingRecipe)
    if "views.size" in given:  # Nothing is trained here, so that is the size to be scored.
        overrides = [f"views.eval_size={given['views.size'].text}", *overrides]
    about = path / "simclr-hpc.json" if path.is_dir() else Path(f"{name}.json")
    if path.is_dir() and not (about.exists() or checkpoint_files.is_in_parts(path)):
        number = (folder := RunFolder.existing(path)).require_checkpoint(step)
        settings = facts.load_recipe(str(folder.as_trained(number).path), overrides)
        return Model(name, settings, folder, number)
    if step is not None:
        raise InputError(f"--step is for a run folder, and {name} is none.")
    if path.suffix == ".onnx":
        raise InputError(f"{name} is for onnxruntime. Name its run, or an export to .pt.")
    if path.exists() and about.exists():
        return Model(name, _exported(path, files.read_json(about), overrides))
    if not path.exists() and (library := library_of(name)) and library.has_releases:
        return Model(
            name, _from_keys([f"model.backbone={name}", "model.weights=pretrained", *overrides])
        )
    if path.suffix in (".pt", ".pth", ".safetensors", ".ckpt") and path.exists():
        return Model(name, _from_keys([f"model.weights={_plain(path)}", *overrides]))
    if not path.exists() and path.suffix not in (".yaml", ".yml") and "/" in name:
        raise InputError(f"{name} is no run, file or released model.{hub_hint(name)}")
    return Model(name, facts.load_recipe(name, overrides))


def _exported(path: Path, about: dict[str, Any], overrides: list[str]) -> TrainingRecipe:
    """An export of the first release tells only its backbone and its preprocessing."""
    steps = about["preprocessing"]
    older = {"model.backbone": about["backbone"], "views.size": steps.get("size")}
    older |= {f"views.{key}": steps[key] for key in ("mean", "std")}
    older |= {"views.eval_crop": steps.get("center_crop", 1)}
    keys = [f"{key}={json.dumps(value)}" for key, value in about.get("recipe", older).items()]
    settings = _from_keys([*keys, f"model.weights={_plain(path)}", *overrides])
    if "pixels" not in about:
        return settings
    return facts.attached(settings, facts.pixels_from(about["pixels"]))


def _from_keys(overrides: list[str]) -> TrainingRecipe:
    settings = recipe.from_overrides(overrides)
    assert isinstance(settings, TrainingRecipe)
    return settings


def _plain(path: Path) -> str:
    return str(path.absolute()).replace("$", "$$")
