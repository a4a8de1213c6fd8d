"""The recipe sections for learning. Nothing here imports torch."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from annotated_types import Ge, Interval

from hpc.errors import SettingError
from hpc.settings.schema import NOT_A_KEY
from hpc.settings.values import Count, NonNegative, Positive, Share, UsersOwn

Objective = Literal[
    "simclr", "supervised", "byol", "mocov3", "simsiam", "vicreg", "barlow", "swav", "dino",
    "dinov2", "mae", "lejepa", "distill",
]  # fmt: skip
"""The modules of `train.methods`."""

METHODS: tuple[str, ...] = get_args(Objective)

Tracker = Literal["tensorboard", "mlflow", "wandb"]
"""The modules of `train.trackers`."""

EDITION = 2
"""A run goes on with the edition that it began with. docs/reference/run-folder.md has how the first
differs."""

Role = Literal["teacher", "student"]

TargetKind = Literal["class", "binary", "multilabel", "regression", "masks"]


@dataclass(frozen=True, kw_only=True)
class Targets:
    """What is predicted from an image. A supervised run measures it once, and keeps it."""

    kind: TargetKind = "class"
    names: tuple[str, ...] = ()
    """The model's outputs, unless they are the source's classes."""

    weights: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """A regression's outputs are standardised by these."""

    asked: str | None = None
    """The value of `train.target` that it was measured under."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    objective: Objective | UsersOwn = "simclr"
    """The [method](methods.md). Its own settings go under `method`."""

    batch_size: Annotated[int, Ge(2)] = 256
    """Images in a step, over all ranks. It need not divide by their number."""

    chunk_size: Annotated[int, Ge(2)] | None = None
    """Saves memory by passing at most so many images through the model at once, counted over all
    ranks. The loss still sees the whole batch, and batch norm sees one chunk. It costs one more
    forward pass."""

    epochs: Count = 100
    """Passes over the images. A pass leaves out the few that don't fill a batch."""

    steps: Count | None = None
    """The length of the run in steps. It wins over `epochs`."""

    temperature: Positive = 0.1
    """Divides the cosine similarities in the loss of SimCLR, MoCo v3, SwAV, DINO and DINOv2."""

    clip_norm: Positive | None = None
    """The largest gradient norm. A larger gradient is scaled down to it."""

    clip_each: Literal["part"] | bool = False
    """Apply `clip_norm` to each tensor's gradient on its own, as DINO does. With `part`, apply it
    to the encoder and to the rest, as DINOv2 does."""

    freeze_encoder: bool = False
    """Train only the head. With `supervised`, this is the linear protocol."""

    last_blocks: Count | None = None
    """Train only so many of the encoder's last blocks, and what follows them. The backward pass
    then stops there. Unset: all of the encoder."""

    anchor: NonNegative = 0.0
    """Holds the features near those of the first weights. This times 1 minus their cosine is added
    to the loss. It costs a copy of the encoder, and one more forward pass."""

    label_fraction: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """With `supervised`, train on this share of each class."""

    target: Literal["auto"] | TargetKind = "auto"
    """What a label is. `auto` takes lists of names for `multilabel`, many fractions for
    `regression`, two classes of rows for `binary`, and names or numbers that count from 0 or 1 for
    `class`. For other numbers, it must be set. `masks` are only for scoring."""

    split_tags: bool | None = None
    """With `multilabel`, whether a space separates tags, as in `cloud rain`. Unset: only between
    numbers. It must be set if the labels could be meant either way."""

    class_weight: Literal["balanced"] | tuple[Positive, ...] = ()
    """With `supervised`, the weight of each class in the loss. For yes-or-no targets, it is the
    weight of a yes. `balanced` makes up for how rare each is."""

    targets: Targets = field(default=Targets(), metadata=NOT_A_KEY)
    """What was measured on the run's labels."""

    edition: int = field(default=EDITION, metadata=NOT_A_KEY)
    """The edition of the methods' mathematics with which the run began."""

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

    shard: Literal["auto", False, "node", "all"] = "auto"
    """Split the weights, the gradients and the optimiser's state over the ranks of each `node`, or
    over `all`. `auto` does so only if the model does not fit otherwise. The result is the same."""

    recompute: Literal["auto"] | bool = "auto"
    """Keep only each block's input, and compute the block again in the backward pass. `auto` does
    so only if the model does not fit otherwise. The result is the same."""

    compress_gradients: bool = False
    """Send gradients as bf16, which halves the traffic and rounds them."""

    deterministic: bool = False
    """Use only GPU algorithms that repeat bit for bit. It costs speed."""

    def __post_init__(self) -> None:
        for key in ("label_fraction", "class_weight"):
            if getattr(self, key) != getattr(TrainConfig, key) and not self.supervised:
                raise SettingError(key, "is only for train.objective=supervised.")

    @property
    def supervised(self) -> bool:
        return self.objective == "supervised"

    @property
    def is_sharded(self) -> bool:
        """`auto` has been settled by the plan, if there is a GPU's memory to plan for."""
        return self.shard in ("node", "all")

    @property
    def saves_memory(self) -> bool:
        return self.is_sharded or self.recompute is True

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

    lr: Positive = 0.075
    """The peak learning rate, before scaling."""

    lr_scaling: Literal["none", "linear", "sqrt"] = "sqrt"
    """`linear` multiplies `lr` by batch_size / 256, and `sqrt` by the root of batch_size."""

    warmup_epochs: NonNegative = 10.0
    """The learning rate rises linearly for this long, and then decays along a cosine."""

    first_lr_scale: Share = 0.0
    """The warm-up starts from this share of the peak."""

    final_lr_scale: Share = 0.0
    """The learning rate ends at this share of its peak."""

    layer_decay: Share = 1.0
    """Each block of the encoder learns at this share of the next one's rate."""

    patch_lr_scale: NonNegative = 1.0
    """A ViT's patch embedding learns at this share of its rate."""

    bias_lr_scale: NonNegative = 1.0
    """Biases and the parameters of norm layers learn at this share of the rate."""

    weight_decay: NonNegative = 1e-6
    """The weight decay."""

    final_weight_decay: NonNegative | None = None
    """The weight decay goes to this along a cosine. Unset: it is constant."""

    decay_biases: bool = False
    """Apply weight decay, and LARS's scaling, to biases and norm layers too."""

    momentum: Annotated[float, Interval(ge=0, le=0.9999)] = 0.9
    """The momentum of LARS and SGD, or AdamW's first beta."""

    beta2: Annotated[float, Interval(ge=0, le=0.9999)] = 0.999
    """AdamW's second beta."""

    lr_in_momentum: bool = True
    """Whether LARS applies the rate before its momentum, as in SimCLR's code, or after it."""

    nesterov: bool = False
    """Use Nesterov's momentum, in SGD."""

    def __post_init__(self) -> None:
        if self.nesterov and not (self.name == "sgd" and self.momentum):
            raise SettingError("nesterov", "is only for optim.name=sgd, with momentum.")

    def peak_lr(self, batch_size: int) -> float:
        scale = {"none": 1.0, "linear": batch_size / 256, "sqrt": math.sqrt(batch_size)}
        return self.lr * scale[self.lr_scaling]


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every_minutes: Positive = 15.0
    """Wall-clock time between saves: the most work that a node failure can cost."""

    every_steps: Count | None = None
    """Also save at each multiple of this step."""

    keep: Count | None = None
    """How many of the newest checkpoints to keep. Unset: 2, of which `hpc clean` removes the
    older."""

    keep_every_epochs: Count | None = None
    """Also save at each multiple of this epoch, and keep those for good."""


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every_steps: Count = 10
    """Steps between lines of metrics.jsonl. Each such step waits for the GPU."""

    trackers: tuple[Tracker, ...] = ("tensorboard",)
    """Where else rank 0 sends the metrics."""

    report: bool = True
    """Write report.html at the end."""

    profile_steps: Annotated[int, Interval(ge=0, le=1000)] = 0
    """Record so many steps with torch.profiler and NVTX ranges, soon after each start."""
