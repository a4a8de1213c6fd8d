"""A run's trained model, loaded on the CPU, and the preprocessing that goes with it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder
from pipelines.config import ViewsConfig
from pipelines.reading import images
from pipelines.rendering import views
from train import methods
from train.architectures import released
from train.distributed import process
from train.encoders import checkpoints
from train.methods import Method
from train.recipe import TrainingRecipe


def load_encoder(run: str | Path, step: int | None = None) -> tuple[nn.Module, "Preprocess"]:
    """What `hpc.load_encoder` returns."""
    recipe, model, _ = load(RunFolder.existing(Path(run)), step)
    return model.encoder.requires_grad_().eval(), Preprocess(released.views_of(recipe))


def load(folder: RunFolder, step: int | None) -> tuple[TrainingRecipe, Method, int]:
    recipe = process.load_recipe(str(folder.path), [])
    state = checkpoints.read(folder, step)
    with torch.random.fork_rng([]):
        model = methods.build(recipe, state.get("classes", ()))
    model.load_weights(state["model"])
    return recipe, model, state["step"]


@dataclass(frozen=True)
class Preprocess:
    """From a PIL image to the tensor that scoring would show the encoder."""

    config: ViewsConfig

    def __call__(self, image: Image.Image) -> torch.Tensor:
        if self.config.kind == "foveated":
            raise InputError("a foveated encoder takes fixations. Use `hpc embed`, or a Loader.")
        image = images.upright_rgb(image)
        centered = views.center_views(self.config, np.array([[image.height, image.width]]))
        top, left, bottom, right = centered.box[0, 0].tolist()
        size = (self.config.size, self.config.size)
        crop = image.resize(size, Image.Resampling.BICUBIC, box=(left, top, right, bottom))
        mean, std = views.statistics(self.config)
        return torch.tensor((np.asarray(crop) - mean) / std).float().permute(2, 0, 1)
