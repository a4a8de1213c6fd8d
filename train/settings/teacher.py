"""What a run knows of the model that it distils. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path

from pipelines.pixels import Pixels
from train.settings.model_config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class FixedTeacher:
    """The run keeps this and the teacher's weights, and so outlives the teacher's files."""

    name: str
    """The value of `method.teacher`."""

    model: ModelConfig
    size: int
    pixels: Pixels
    """How it wants its input, with the mean and the deviation filled in."""

    run: Path | None = None
    """The run or the checkpoint with its weights, if they are not `model`'s first ones."""

    network: str = "auto"
    """That run's `eval.network`."""
