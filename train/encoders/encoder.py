"""What the rest of the code asks of a model, whichever library it is from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from hpc.settings.config import RunConfig
from hpc.storage import files
from pipelines.config import ViewsConfig
from train.encoders.tokens import Transformer
from train.settings.libraries import Release
from train.settings.model_config import ModelConfig

Weights = dict[str, Tensor]
Start = Literal["usual", "dino", "dinov2", "mae", "swav"]


class Encoder(ABC):
    """An adapter holds its library's network unwrapped, so that the weights keep their names."""

    module: nn.Module
    """It takes a batch of views to a vector of features for each. Its weights start out random."""

    classifier: str | None = None
    """The name of the last layer, which was taken off."""

    options: Mapping[str, Any] = {}
    """What the library's constructor needs beside the name."""

    has_folders: ClassVar[bool] = False
    """Whether the library keeps a model as a folder, which `save_folder` writes."""

    def __init__(self, config: ModelConfig, views: ViewsConfig, run: RunConfig) -> None:
        self.config, self.views, self.run = config, views, run
        self.module = self.build()

    @property
    def size(self) -> int:
        """The size of the views that the network is built for. A released one keeps its own."""
        return (self.config.release and self.config.release.built_size) or self.views.size

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def build_lines(self, head: nn.Linear | None) -> list[str]:
        """Return Python that makes `model`, an empty network which the exported weights fit."""

    @property
    def as_published(self) -> nn.Module:
        """The part of `module` whose weights have the library's own names."""
        return self.module

    def start_as(self, start: Start) -> None:  # noqa: B027 (most have one way to start)
        """Draw some first weights again, as the authors of a method do."""

    @staticmethod
    def transformer(module: Any) -> Transformer | None:
        """Return the parts of a network, if it is a plain ViT of this library."""
        return None

    @staticmethod
    def describe(name: str, config: ModelConfig) -> Release:
        """Return what the library has published with a model's weights."""
        return Release(backbone=config.backbone)

    @classmethod
    def download(cls, name: str, path: Path) -> None:
        import safetensors.torch

        state = {key: x.contiguous().clone() for key, x in cls.published(name).state_dict().items()}
        with files.replacing(path) as file:
            file.write(safetensors.torch.save(state))

    @staticmethod
    def published(name: str) -> nn.Module:
        raise LookupError("its library has no published weights")

    def save_folder(self, folder: Path) -> None:
        raise NotImplementedError

    def _arguments(self, **first: Any) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in {**first, **self.options}.items())
