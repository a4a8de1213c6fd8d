"""The recipe sections for learning. Nothing here imports torch."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpc.errors import SettingError, suggest
from hpc.settings.schema import Shaped, check_positive, check_range
from train import torchvision_names

Objective = Literal["simclr", "supervised"]
"""The modules of `train.objectives`."""

Tracker = Literal["tensorboard", "mlflow", "wandb"]
"""The modules of `train.trackers`."""


class Pretrained(Shaped):
    pattern = r"(?i)pretrained|default|imagenet1k_\w+|timm/[^/]+"
    in_words = "pretrained, IMAGENET1K_V2 and the like, timm/NAME"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    backbone: str = "resnet50"
    """A torchvision classifier, `timm/NAME`, your own `module:function`, or `convnet`: four
    layers, small enough for a CPU."""

    weights: Pretrained | Path | None = None
    """The encoder's first weights: published ones, a `.pt` or `.safetensors` file, or a run
    folder. Unset: random."""

    small_stem: bool = False
    """Give a ResNet a 3x3 first layer with no stride and no pooling, for images near 32 pixels."""

    pool: bool = True
    """Average the last feature map of a ResNet or the convnet. Otherwise all of it is kept."""

    widths: tuple[int, ...] = (16, 32, 64, 64)
    """The convnet's channels, layer by layer."""

    strides: tuple[int, ...] = (2, 2, 1, 2)
    """The convnet's strides."""

    head_layers: int = 3
    """Linear layers in the projection head."""

    head_norm: bool = True
    """Follow each with batch norm. Otherwise they have biases."""

    head_width: int | None = None
    """The width of the head's hidden layers. Unset: the encoder's."""

    head_out: int = 128
    """The width of the projections that the loss compares."""

    def __post_init__(self) -> None:
        check_range(self, "head_layers", "head_width", "head_out", least=1)
        names = ["convnet", *torchvision_names.NAMES]
        if self.backbone.strip().lower() in names:
            object.__setattr__(self, "backbone", self.backbone.strip().lower())
        elif not re.fullmatch(r"timm/[^/]+|[\w.]+:[\w.]+", self.backbone):
            raise SettingError(
                "backbone",
                f'is "{self.backbone}", but must be a torchvision classifier, convnet, timm/NAME '
                f"or module:function.{suggest(self.backbone, names)}",
            )
        if self.small_stem and not self.is_resnet and self.backbone != "convnet":
            raise SettingError("small_stem", "is only for torchvision's ResNets.")
        if not self.pool and not self.is_resnet and self.backbone != "convnet":
            raise SettingError(
                "pool", "can be false only for the convnet and torchvision's ResNets."
            )
        if len(self.widths) != len(self.strides) or min(self.widths + self.strides, default=0) < 1:
            raise SettingError("widths", "and model.strides must be as many numbers, all above 0.")
        has_published = self.backbone in names[1:] or self.backbone.startswith("timm/")
        if isinstance(self.weights, Pretrained) and not has_published:
            raise SettingError("weights", f"is {self.weights}, but {self.backbone} has none.")

    @property
    def is_resnet(self) -> bool:
        return self.backbone in torchvision_names.RESNETS


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    objective: Objective = "simclr"
    """The loss. `simclr` matches each image's views against all others, and `supervised` predicts
    its label."""

    batch_size: int = 256
    """Images in a step, over all ranks. It need not divide by their number."""

    chunk_size: int | None = None
    """Saves memory by passing at most so many images through the model at once, counted over all
    ranks. The loss still sees the whole batch, and batch norm sees one chunk. It costs one more
    forward pass."""

    epochs: int = 100
    """Passes over the images. A pass leaves out the few that don't fill a batch."""

    steps: int | None = None
    """The length of the run in steps. It wins over `epochs`."""

    temperature: float = 0.1
    """Divides the cosine similarities in the loss."""

    freeze_encoder: bool = False
    """Train only the head. With `supervised`, this is the linear protocol."""

    label_fraction: float = 1.0
    """With `supervised`, train on this share of each class."""

    batch_norm: Literal["global", "node", "gpu", "frozen"] = "global"
    """Whether batch norm takes its statistics over all ranks, one node or one GPU. `node` and `gpu`
    are faster, but the results then depend on the number of GPUs. `frozen` uses the running
    statistics, and does not update them."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is a GPU if the job asked for one or the machine has one."""

    precision: Literal["auto", "fp32", "bf16", "fp16", "fp64"] = "auto"
    """`auto` is bf16 on GPUs that have it, fp16 with loss scaling on others, and fp32 on CPUs."""

    compile: Literal["auto"] | bool = "auto"
    """Run the model through torch.compile. `auto` does so on a GPU where the compiler works, and
    not on a CPU. What it builds is cached for later starts."""

    compress_gradients: bool = False
    """Send gradients as bf16, which halves the traffic and rounds them."""

    deterministic: bool = False
    """Use only GPU algorithms that repeat bit for bit. It costs speed."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size", least=2)
        check_range(self, "epochs", "steps", least=1)
        check_range(self, "chunk_size", least=2)
        check_range(self, "label_fraction", least=0, most=1)
        check_positive(self, "temperature", "label_fraction")
        if self.label_fraction < 1 and not self.supervised:
            raise SettingError("label_fraction", "is only for train.objective=supervised.")

    @property
    def supervised(self) -> bool:
        return self.objective == "supervised"

    def compiles_on(self, device_type: str) -> bool:
        """Runs on a CPU are short, so there `auto` saves the minutes that compiling takes."""
        return device_type == "cuda" if self.compile == "auto" else self.compile

    @property
    def chunks(self) -> int:
        return math.ceil(self.batch_size / (self.chunk_size or self.batch_size))


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["lars", "sgd", "adamw"] = "lars"
    """The optimiser."""

    lr: float = 0.075
    """The peak learning rate, before scaling."""

    lr_scaling: Literal["none", "linear", "sqrt"] = "sqrt"
    """`linear` multiplies `lr` by batch_size / 256, and `sqrt` by the root of batch_size."""

    warmup_epochs: float = 10.0
    """The learning rate rises linearly for this long, and then decays to zero along a cosine."""

    weight_decay: float = 1e-6
    """The weight decay. It does not apply to biases or batch norm."""

    momentum: float = 0.9
    """The momentum of LARS and SGD, or AdamW's first beta."""

    nesterov: bool = False
    """Use Nesterov's momentum, in SGD."""

    def __post_init__(self) -> None:
        check_positive(self, "lr")
        check_range(self, "warmup_epochs", "weight_decay", least=0)
        check_range(self, "momentum", least=0, most=0.9999)
        if self.nesterov and not (self.name == "sgd" and self.momentum):
            raise SettingError("nesterov", "is only for optim.name=sgd, with momentum.")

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
    """Score the model at step 0 and at the end: by kNN and a linear probe, or a classifier by its
    own answers."""

    every_epochs: int | None = None
    """Also score it this often."""

    bank_size: int = 50_000
    """The most training images that kNN and the probe learn from during training.
    `hpc evaluate` takes all, unless you give it this key."""

    batch_size: int = 256
    """Views that a rank scores at a time."""

    online_probe: bool = True
    """Where there are labels, train a linear classifier on detached features as the run goes."""

    def __post_init__(self) -> None:
        check_range(self, "every_epochs", "batch_size", least=1)
        check_range(self, "bank_size", least=2)


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every_steps: int = 10
    """Steps between lines of metrics.jsonl. Each such step waits for the GPU."""

    trackers: tuple[Tracker, ...] = ("tensorboard",)
    """Where else rank 0 sends the metrics."""

    report: bool = True
    """Write report.html at the end."""

    profile_steps: int = 0
    """Record so many steps with torch.profiler and NVTX ranges, soon after each start."""

    def __post_init__(self) -> None:
        check_range(self, "profile_steps", least=0, most=1000)
        check_range(self, "every_steps", least=1)
