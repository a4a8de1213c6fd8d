"""The commands and the recipe class. They are loaded by name, so `hpc` imports no other package."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("hpc", "pipelines", "train")

RECIPE_CLASS = "train.settings.recipe:TrainingRecipe"
"""The dataclass whose fields are a recipe's sections."""

BUNDLED_RECIPES = ROOT / "train" / "recipes"
DEFAULT_RECIPE = "simclr.yaml"

COMMANDS = {
    "submit": ("hpc.commands.submit", "Check a recipe and submit it, or go on with a run."),
    "status": ("hpc.commands.status", "Show a run's progress, or compare a folder of runs."),
    "cancel": ("hpc.commands.cancel", "Save and stop a run for good."),
    "clean": ("hpc.commands.clean", "Free the space that finished runs no longer need."),
    "evaluate": ("train.commands.evaluate", "Score a checkpoint by kNN and a linear probe."),
    "export": ("train.commands.export", "Write an encoder that plain torchvision or timm loads."),
    "embed": ("train.commands.embed", "Write the features of any images."),
    "report": ("train.commands.report", "Write a page about a run, or one that compares many."),
    "track": ("train.commands.track", "Send a run's trackers what they lack."),
    "scan": ("pipelines.commands.scan", "Count a data set's images, and find the bad ones."),
    "pack": ("pipelines.commands.pack", "Write a data set as WebDataset shards."),
    "preview": ("train.commands.preview", "Draw the views that the model will see."),
    "bench": ("train.commands.bench", "Time the loader, the model and the whole step."),
    "copy": ("hpc.commands.copy", "Copy a bundled recipe, script, site profile or definition."),
    "doctor": ("hpc.commands.doctor", "Test the nodes, image, data and network in a short job."),
    "shell": ("hpc.commands.shell", "Open a shell in a job's container and environment."),
    "image": ("hpc.commands.image", "Build the container image."),
    "run": ("hpc.commands.run", "Run one task of a job. srun starts this."),
    "guard": ("hpc.commands.guard", "Beside srun, end it if it outlives its tasks."),
    "finish": ("hpc.commands.finish", "After srun, record the outcome and requeue if need be."),
    "train": ("train.commands.train", "Run the trainer itself, alone or under torchrun."),
    "checkup": ("train.commands.checkup", "Take the measurements of doctor, on one rank."),
}
"""Each command's module, which has `add_arguments(parser)` and `main(args)`, and its summary."""

STOPPABLE = ("run", "train", "guard", "finish")
"""For these commands a signal means "save and stop", and does not kill the process."""


def load(name: str) -> Any:
    """Import "module" or "module:attribute" from the packages that lie beside `hpc`.

    The ordinary search would find a user's own train.py first.
    """
    for package in PACKAGES:
        if package not in sys.modules:
            spec = PathFinder.find_spec(package, [str(ROOT)])
            assert spec, f"{package} is missing from {ROOT}"
            assert spec.loader
            sys.modules[package] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[package])
    return pkgutil.resolve_name(name if ":" in name else f"{name}:")


@contextlib.contextmanager
def own_packages() -> Iterator[None]:
    """Set a user's module aside for the block, if it has been imported under one of our names."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in PACKAGES}
    ours = [name for name in PACKAGES if Path(files[name]).resolve().parent == ROOT / name]
    clashing = [name for name in PACKAGES if name in sys.modules and name not in ours]
    theirs = take_out(clashing)
    try:
        yield
    finally:
        take_out(clashing)
        sys.modules |= theirs


def take_out(packages: Collection[str]) -> dict[str, ModuleType]:
    """Make Python forget that it has imported these packages, and return their modules."""
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def shipped(folder: str) -> Path:
    """Return a top-level folder or file of the repository. A wheel carries it inside `hpc`."""
    installed = ROOT / "hpc" / "shipped" / folder
    return installed if installed.exists() else ROOT / folder
