"""Which backend renders a run's views. They round differently, so a run keeps its first one."""

import logging

import torch

from hpc.errors import InputError
from pipelines.rendering.backends import BACKENDS, choose_backend, fastest_backends
from train.data.facts import read_facts
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def rendering_device(recipe: TrainingRecipe, device: torch.device | None) -> torch.device:
    """`device` is the model's."""
    on_host = recipe.data.device == "cpu" or (recipe.data.backend == "dali" and torch.version.hip)
    on_host = on_host or recipe.views.kind == "none"
    return torch.device("cpu") if device is None or on_host else device


def choose(recipe: TrainingRecipe, device: torch.device | None) -> str:
    wanted = recipe.data.backend
    kept = _used_so_far(recipe) if wanted == "auto" else None
    pixels = recipe.views.pixels
    if recipe.data.device == "cuda" and not pixels.are_photos:
        raise InputError(f"data.device is cuda, but {pixels} are rendered on the CPU.")
    kept = None if kept == "dali" and not pixels.are_photos else kept
    return choose_backend(kept or wanted, rendering_device(recipe, device), pixels)


def explain(recipe: TrainingRecipe, device: torch.device, chosen: str) -> None:
    """Tell the user if the backend is not the fastest, or not the one that the run has used."""
    where, pixels = rendering_device(recipe, device), recipe.views.pixels
    used, fastest = _used_so_far(recipe), fastest_backends(where, pixels)[0]
    if pixels.kind == "values" and recipe.data.backend == "auto":
        log.info(f"DALI renders only 8-bit photos, so {chosen} renders these on the host.")
    if recipe.data.backend != "auto":
        if used not in (None, chosen):
            log.warning(
                f"the run has used {used} so far, and {chosen} rounds its views differently."
            )
    elif chosen == used != fastest:
        log.info(
            f"The run keeps {used}, which it began with. data.backend={fastest} may be faster."
        )
    elif chosen != fastest:
        log.warning(f"{BACKENDS[fastest].package} is not installed, so {chosen} renders the views.")


def _used_so_far(recipe: TrainingRecipe) -> str | None:
    kept = read_facts(recipe.run.dir, recipe)
    return kept.backend if kept else None
