"""A recipe's images, opened: for training, and for scoring where there are labels."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hpc.errors import InputError
from pipelines.loader import Loader, choose_backend
from pipelines.sources import Source, open_source
from train.config import TrainingRecipe
from train.world import World


@dataclass(frozen=True, kw_only=True)
class Data:
    recipe: TrainingRecipe
    backend: str
    train: Source
    val: Source | None

    @classmethod
    def open(cls, recipe: TrainingRecipe, *, scoring: bool) -> "Data":
        backend = choose_backend(recipe.data.backend)
        train = open_source(recipe.data.path, "train")
        location = recipe.data.validation if scoring else None
        val = open_source(location, "val") if location else None
        if val is not None:
            for key, source in (("data.path", train), ("data.val_path", val)):
                if not source.classes:
                    loose = source.name(int(source.labels.argmin()))
                    raise InputError(
                        f"scores need labels, but {loose} in {key} has no class folder."
                    )
            if strangers := [name for name in val.classes if name not in train.classes]:
                raise InputError(
                    f"data.val_path has classes that data.path lacks: {', '.join(strangers[:5])}."
                )
        return cls(recipe=recipe, backend=backend, train=train, val=val)

    def val_labels(self) -> NDArray[np.int64]:
        """Return them numbered as in training, even if validation lacks a class."""
        assert self.val is not None
        renumbered = np.array([self.train.classes.index(name) for name in self.val.classes])
        labels: NDArray[np.int64] = renumbered[self.val.labels]
        return labels

    def identity(self) -> dict[str, str]:
        sources = {"the list of images": self.train, "the list of validation images": self.val}
        return {
            name: f"{len(source)} files ({source.fingerprint()})" if source else "none"
            for name, source in sources.items()
        }

    def loader(self, source: Source, world: World) -> Loader:
        config = self.recipe.data
        return Loader(
            source=source,
            config=self.recipe.views,
            backend=self.backend,
            device=torch.device("cpu") if config.device == "cpu" else world.device,
            threads=config.threads or world.threads,
        )
