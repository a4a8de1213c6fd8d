"""A run's trained model, loaded on the CPU, and the preprocessing that goes with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder, Step
from pipelines.config import ViewsConfig
from pipelines.decoding import conversion, images
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.rendering import views
from pipelines.stores.dataset import content_of
from train import methods
from train.checkpoints import loading
from train.data import facts
from train.methods import Method
from train.network import ScoredParts
from train.settings.recipe import TrainingRecipe


def load_encoder(
    run: str | Path, step: Step = None, network: str | None = None
) -> tuple[nn.Module, "Preprocess"]:
    """What `hpc.load_encoder` returns."""
    overrides = [f"eval.network={network}"] if network else []
    folder = RunFolder.existing(Path(run))
    recipe, model, _ = load(folder, folder.require_checkpoint(step), overrides)
    return model.encoder.requires_grad_().eval(), Preprocess(recipe.views)


def load(
    folder: RunFolder, step: int | None, overrides: Sequence[str] = ()
) -> tuple[TrainingRecipe, Method, int]:
    """The method's `encoder` is the one that is scored. Its other parts have no weights."""
    recipe = facts.load_recipe(str(folder.as_trained(step).path), list(overrides))
    state = loading.read(folder, step)
    build = partial(methods.build, recipe, state.get("classes", ()))
    with torch.random.fork_rng([]):
        model: Method = ScoredParts(state["model"]).placed(build)
    model.encoder = model.backbone.module = model.scored_encoder
    return recipe, model, state["step"]


@dataclass(frozen=True)
class Preprocess:
    """From a PIL image, an array, or a file's path or bytes, to what scoring shows the encoder."""

    config: ViewsConfig

    def __call__(self, image: Any) -> torch.Tensor:
        config, pixels = self.config.scored, self.config.pixels
        if config.kind == "foveated":
            raise InputError("a foveated encoder takes fixations. Use `hpc embed`, or a Loader.")
        try:
            values = self._values(image)
        except BadImage as bad:
            raise InputError(f"the image can't be used: {bad}.") from None
        if config.kind == "none":
            return torch.from_numpy(
                conversion.normalized(conversion.scaled(values, pixels), pixels)
            )
        box = views.center_views(config, np.array([values.shape[:2]])).box[0, 0].tolist()
        if not pixels.are_photos:
            from pipelines.rendering.opencv.resampling import resize_values

            view = resize_values(
                values, box, config.size, partial(conversion.scaled, pixels=pixels)
            )
            return torch.from_numpy(conversion.normalized(view, pixels)).permute(2, 0, 1)
        (top, left, bottom, right), size = box, (config.size, config.size)
        crop = Image.fromarray(values).resize(
            size, Image.Resampling.BICUBIC, (left, top, right, bottom)
        )
        mean, std = views.statistics(config)
        return torch.tensor((np.asarray(crop) - mean) / std).float().permute(2, 0, 1)

    def _values(self, image: Any) -> Values:
        if isinstance(image, Image.Image) and self.config.pixels.kind == "photos-1":
            return np.asarray(images.upright_rgb(image))
        sample = conversion.sample_of(content_of(image), pixels=self.config.pixels)
        if isinstance(sample, BadImage):
            raise sample
        return np.asarray(images.picture(sample)) if self.config.pixels.are_photos else sample.data
