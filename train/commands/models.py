"""What `embed` and `evaluate` take as a model: a run, a released model, an export or a recipe."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc.commands import as_job
from hpc.errors import InputError
from hpc.settings import recipe, yaml_reader
from hpc.state import overview
from hpc.storage import checkpoint_files, files
from hpc.storage.runfolder import RunFolder
from train.data import facts
from train.settings.libraries import hub_hint, library_of
from train.settings.recipe import TrainingRecipe


@dataclass(frozen=True)
class Model:
    name: str
    settings: TrainingRecipe
    folder: RunFolder | None = None
    """Without a run, the weights are those that the recipe would start from."""

    @property
    def paths(self) -> list[Path]:
        """What a job must be able to read."""
        return (
            [self.folder.path]
            if self.folder
            else [*filter(Path.exists, [Path(self.name).absolute().parent])]
        )


def add_arguments(parser: argparse.ArgumentParser, more: str = "") -> None:
    kinds = f"a run folder{more}, a released model's name, an exported file or a recipe"
    parser.add_argument("run", metavar="MODEL", help=kinds)
    parser.add_argument("--step", type=int, help="a run's checkpoint to use (default: the newest)")


def named(name: str, overrides: list[str], step: int | None = None) -> Model:
    path, given = Path(name), yaml_reader.from_overrides(overrides, TrainingRecipe)
    if "views.size" in given:  # Nothing is trained here, so that is the size to be scored.
        overrides = [f"views.eval_size={given['views.size'].text}", *overrides]
    about = path / "simclr-hpc.json" if path.is_dir() else Path(f"{name}.json")
    if path.is_dir() and not (about.exists() or checkpoint_files.is_in_parts(path)):
        (folder := RunFolder.existing(path)).require_checkpoint(step)
        return Model(name, facts.load_recipe(str(folder.as_trained(step).path), overrides), folder)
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


def in_folder(name: str, overrides: list[str], step: int | None = None) -> list[Model]:
    """Return the models of a sweep's runs that have a checkpoint, or else the one that is named."""
    is_one = any((Path(name) / mark).exists() for mark in ("status.json", "simclr-hpc.json"))
    if is_one or not (runs := list(overview.runs_in(Path(name)))):
        return [named(name, overrides, step)]
    ready = [run for run in runs if (step in run.saved_steps() if step else run.saved_steps())]
    for run in (run for run in runs if run not in ready):
        print(f"{run.path} is left out: it has no such checkpoint yet.")
    if not ready:
        raise InputError(f"no run in {name} has a checkpoint.")
    return [named(str(run.path), overrides, step) for run in ready]


def network_of(
    model: Model, settings: TrainingRecipe, ranks: Any, step: int | None
) -> tuple[Any, int]:
    """Return the network on every rank, and its step. `settings` has what was measured."""
    from train.checkpoints import loading, weights
    from train.network import Network

    if model.folder:
        state = loading.read(model.folder, step, ranks)
        return Network.restored(settings, ranks.bound, state), state["step"]
    network = Network(settings, ranks.bound, ["any", "class"])
    network.model.classifies = False  # Its head has learned nothing.
    if settings.model.first_weights:
        first = weights.read(settings.model, settings.eval.network) if ranks.rank == 0 else {}
        weights.load_into(network.model, ranks.from_rank_zero(first))
    return network, 0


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


def submit(model: Model, args: argparse.Namespace, shown: list[Path]) -> int:
    """Run the same command as a job. Its logs go with the run's, if there is one."""
    if not model.folder:
        model.settings.fetch_inputs()
        model.settings.check_before_queue()  # It fetches the weights, since nodes may be offline.
    logs = as_job.folder_for(args, model.folder.path if model.folder else None)
    return as_job.submit(model.settings, args, logs, shown, args.overrides)
