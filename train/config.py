"""The recipe sections for learning, and the whole recipe. Nothing here imports torch."""

import math
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from hpc.config import Recipe
from hpc.errors import InputError, SettingError
from hpc.schema import check_positive, check_range, flatten
from pipelines import listing
from pipelines.config import DataConfig, Location, ViewsConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: Literal[
        "convnet",
        "resnet18",
        "resnet34",
        "resnet50",
        "resnet101",
        "resnet152",
        "resnext50_32x4d",
        "resnext101_32x8d",
        "resnext101_64x4d",
        "wide_resnet50_2",
        "wide_resnet101_2",
    ] = "resnet50"
    """One of torchvision's ResNets, or `convnet`: four layers, small enough for a CPU."""

    small_stem: bool = False
    """Give a ResNet a 3x3 first layer with no stride and no pooling, for images near 32 pixels."""

    head_layers: int = 3
    """Linear layers in the projection head, each followed by batch norm."""

    head_width: int | None = None
    """The width of the head's hidden layers. Unset: the encoder's."""

    head_out: int = 128
    """The width of the projections that the loss compares."""

    def __post_init__(self) -> None:
        check_range(self, "head_layers", "head_width", "head_out", least=1)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    objective: Literal["simclr"] = "simclr"
    """What is learned."""

    batch_size: int = 256
    """Images in a step, over all ranks. It need not divide by their number."""

    epochs: int = 100
    """Passes over the images. A pass leaves out the few that don't fill a batch."""

    steps: int | None = None
    """The length of the run in steps. It wins over `epochs`."""

    temperature: float = 0.1
    """Divides the cosine similarities in the loss."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is a GPU if the job asked for one or the machine has one."""

    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    """`auto` is bf16 on GPUs that have it, fp16 with loss scaling on others, and fp32 on CPUs."""

    deterministic: bool = False
    """Use only GPU algorithms that repeat bit for bit. It costs speed."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size", least=2)
        check_range(self, "epochs", "steps", least=1)
        check_positive(self, "temperature")


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["lars", "sgd", "adamw"] = "lars"
    """The optimiser."""

    lr: float = 0.075
    """The peak learning rate, before scaling."""

    lr_scaling: Literal["none", "linear", "sqrt"] = "sqrt"
    """`linear` multiplies `lr` by batch_size / 256, and `sqrt` by the root of batch_size."""

    warmup_epochs: float = 10.0
    """The rate rises in a line for this long, then falls to zero along a cosine."""

    weight_decay: float = 1e-6
    """Applies to weights, and not to biases or batch norm."""

    momentum: float = 0.9
    """For LARS and SGD, and AdamW's first beta."""

    def __post_init__(self) -> None:
        check_positive(self, "lr")
        check_range(self, "warmup_epochs", "weight_decay", least=0)
        check_range(self, "momentum", least=0, most=0.9999)

    def peak_lr(self, batch_size: int) -> float:
        scale = {"none": 1.0, "linear": batch_size / 256, "sqrt": math.sqrt(batch_size)}
        return self.lr * scale[self.lr_scaling]


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every_minutes: float = 15.0
    """Wall-clock time between saves: the most work that a node failure can cost."""

    every_steps: int | None = None
    """Also save at each multiple of this step."""

    keep: int = 2
    """How many of the newest checkpoints to keep."""

    keep_every_epochs: int | None = None
    """Also save at each multiple of this epoch, and keep those for good."""

    def __post_init__(self) -> None:
        check_positive(self, "every_minutes")
        check_range(self, "every_steps", "keep", "keep_every_epochs", least=1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    enabled: bool = True
    """Score the frozen encoder by kNN and a linear probe, at step 0 and at the end."""

    every_epochs: int | None = None
    """Also score it this often."""

    bank_size: int = 50_000
    """The most training images that kNN and the probe learn from."""

    def __post_init__(self) -> None:
        check_range(self, "every_epochs", least=1)
        check_range(self, "bank_size", least=2)


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every_steps: int = 10
    """Steps between lines of metrics.jsonl. Each such step waits for the GPU."""

    def __post_init__(self) -> None:
        check_range(self, "every_steps", least=1)


_LEARNING = ("run.seed", "data.path", "views.", "model.", "train.", "optim.")
_FREE = ("train.device", "train.deterministic")


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    data: DataConfig = field(default_factory=DataConfig)
    views: ViewsConfig = field(default_factory=ViewsConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data.device == "cuda" and self.train.device == "cpu":
            raise SettingError("data.device", "is cuda, but train.device is cpu.")

    @property
    def device(self) -> Literal["auto", "cpu", "cuda"]:
        return "cuda" if self.data.device == "cuda" else self.train.device

    def input_paths(self) -> list[Path]:
        return [path for path in (self.data.path, self.data.val_path) if isinstance(path, Path)]

    def learning_settings(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in flatten(self).items()
            if key.startswith(_LEARNING) and key not in _FREE
        }

    def shared_settings(self) -> dict[str, str]:
        """Return what every rank must have alike. Paths may differ between machines."""
        return {
            key: str(value)
            for key, value in flatten(self).items()
            if key.startswith((*_LEARNING, "eval.", "log.")) and key not in (*_FREE, "data.path")
        }

    def check_inputs(self, world_size: int) -> None:
        batch_size = self.train.batch_size
        if batch_size < world_size:
            raise InputError(
                f"train.batch_size is {batch_size}, fewer than the {world_size} ranks that share "
                "it. It counts the images of all ranks together."
            )
        names = _first_names("data.path", self.data.path, batch_size)
        count = listing.DEMO_COUNTS["train"] if self.data.path == "demo" else len(names)
        if count < batch_size:
            raise InputError(
                f"train.batch_size is {batch_size}, but data.path has only {count} images."
            )
        if self.eval.enabled and self.data.val_path:
            val_names = _first_names("data.val_path", self.data.val_path, 1)
            for key, found in (("data.path", names), ("data.val_path", val_names)):
                if loose := [name for name in found if listing.class_of(name) is None]:
                    raise InputError(
                        f"scores need labels, but {loose[0]} in {key} is in no class folder.\n"
                        "Leave data.val_path unset to train without scores."
                    )


def _first_names(key: str, location: Location, count: int) -> list[str]:
    """List no more than is needed: a whole data set takes minutes on a shared file system."""
    if not isinstance(location, Path):
        return []
    try:
        return list(islice(listing.image_names(location), count))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
