"""The whole recipe, and the checks that span its sections. Nothing here imports torch."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from hpc import catalog
from hpc.errors import InputError, MissingPackage, SettingError
from hpc.settings.config import Idle, Recipe
from hpc.settings.schema import NOT_A_KEY, field_types, flatten
from hpc.storage import checkpoint_files, files
from hpc.storage.runfolder import RunFolder
from pipelines import formats
from pipelines.choices import READING_KEYS, Choices
from pipelines.config import STAGE_VARIABLE, DataConfig, ViewsConfig, asked_of
from pipelines.formats import Split, inputs, patterns, published
from pipelines.formats.inputs import QuickCheck
from train.settings import idle_keys, torchvision_names
from train.settings.config import CheckpointConfig, LogConfig, OptimConfig, Targets, TrainConfig
from train.settings.eval_config import EvalConfig, EvalSet
from train.settings.libraries import hub_hint
from train.settings.model_config import ModelConfig
from train.settings.teacher import FixedTeacher

log = logging.getLogger(__name__)

_READING = tuple(
    f"data.{key}" for key in READING_KEYS if key not in ("format", "root", "val_split")
)
_HOLDING_OUT = ("data.val_fraction", "data.group_by")
_LEARNING = (
    "run.seed", "data.path", "data.shuffle", *_READING, *_HOLDING_OUT, "data.channel", "data.range",
    "data.nodata", "data.tile_", "views.", "model.", "train.", "method", "optim.",
)  # fmt: skip
_FREE = (
    "train.device",
    "train.deterministic",
    "train.compile",
    "train.shard",
    "train.recompute",
    "views.eval_size",
    "views.eval_crop",
)
_NEED_NO_TRIAL = ("convnet", *torchvision_names.NAMES)
_PATHS = ("data.path", "model.weights", "eval.sets")
_KEY_OF_A_SET = re.compile(rf"(?<![\w/.])(?:data|train)\.({'|'.join(field_types(EvalSet))})\b")


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    data: DataConfig = field(default_factory=DataConfig)
    views: ViewsConfig = field(default_factory=ViewsConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    method: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    """The method's own settings, as text. Its class needs torch, and checks them when it is built.
    """

    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)

    teacher: FixedTeacher | None = field(default=None, metadata=NOT_A_KEY)
    set_name: str = field(default="", metadata=NOT_A_KEY)
    """In a recipe from `for_each_set`, the name of the set that `data` reads."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data.device == "cuda" and self.train.device == "cpu":
            raise SettingError("data.device", "is cuda, but train.device is cpu.")
        if self.train.objective == "simclr" and self.views.per_image < 2:
            raise SettingError(
                "views.kind", "gives one view, and train.objective=simclr needs two."
            )
        if self.train.supervised and self.train.target == "masks" and not self.set_name:
            raise SettingError("train.target", "is masks, which are only for scoring.")
        if (path := Path(os.path.expanduser(os.path.expandvars(self.teacher_name)))).name:
            absolute = {"teacher": str(path.absolute())} if os.path.lexists(path) else {}
            object.__setattr__(self, "method", self.method | absolute)

    @property
    def teacher_name(self) -> str:
        return str(self.method.get("teacher", "")) if self.train.objective == "distill" else ""

    def for_each_set(self) -> list[Self]:
        """Return a recipe for each of `eval.sets`, which reads that set as its own data."""
        return [
            replace(
                self,
                set_name=name,
                data=own.within(self.data),
                eval=replace(self.eval, sets={}, best=None),
                train=replace(
                    self.train,
                    target=own.target,
                    split_tags=own.split_tags,
                    class_weight=(),
                    targets=Targets(),
                ),
            )
            for name, own in self.eval.sets.items()
        ]

    @contextlib.contextmanager
    def with_its_keys(self) -> Iterator[None]:
        """Within this, an error about a named set speaks of that set's keys, and not of `data`."""
        try:
            yield
        except InputError as error:
            if self.set_name:
                own = f"eval.sets.{self.set_name}"
                text = _KEY_OF_A_SET.sub(rf"{own}.\1", str(error))
                error.args = (text if text.startswith(own) else f"{own}: {text}",)
            raise

    @property
    def needs_labels(self) -> bool:
        """Whether this is the data of a supervised run, which needs labels even without scores."""
        return self.train.supervised and not self.set_name

    def scores_masks(self, *, has_classes: bool) -> bool:
        """Tiles take their classes from masks, and a run's own images may have classes too."""
        data, target = self.data, self.train.target
        if target != "auto" or self.needs_labels:
            return target == "masks"
        has_other_labels = data.labels not in ((), ("none",)) if self.set_name else has_classes
        return data.has_masks and not (data.tile_size or has_other_labels)

    @property
    def device(self) -> Literal["auto", "cpu", "cuda"]:
        return "cuda" if self.data.device == "cuda" else self.train.device

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.run.dir and RunFolder(self.run.dir).saved_steps())

    def kept_index(self, split: str) -> Path | None:
        """Return the run's own list of images. It has one from its first step on."""
        file = self.run.dir and RunFolder(self.run.dir).index(split)
        return file if file and file.exists() else None

    def choices_for(self, split: Split) -> Choices:
        """Return all that decides how a split's path is read."""
        run = self.run.dir if self.has_checkpoint else None
        measured = run and (files.read_json(RunFolder(run).measured) or {"pixels": {}})
        return self.data.choices_for(split)._replace(
            as_rows=self.views.kind == "none",
            as_stored=bool(measured and measured["pixels"].get("as_stored", True)),
        )

    def input_paths(self) -> list[Path]:
        paths = []
        for data in (self.data, *(each.data for each in self.for_each_set())):
            paths += formats.folders(data.path, "train", data.choices)
            paths += formats.folders(data.val_path, "val", data.choices)
        paths += [self.model.weights] if isinstance(self.model.weights, Path) else []
        if (teacher := Path(self.teacher_name)).is_absolute() and teacher.exists():
            run = RunFolder.holding(teacher)  # An export's description lies beside it.
            paths.append(run[0].path if run else teacher if teacher.is_dir() else teacher.parent)
        return paths

    def node_folders(self) -> dict[str, Path]:
        stage = self.data.stage_folder()
        return super().node_folders() | ({STAGE_VARIABLE: stage} if stage else {})

    def learning_settings(self) -> dict[str, Any]:
        """A key counts as unchanged if it only says where or what the run's own images are."""
        settings, unset = self.learning_settings_as_given(), flatten(TrainingRecipe())
        if self._has_its_images_elsewhere:
            del settings["data.path"]
        return settings | {key: unset[key] for key in self._keys_for_old_guesses}

    def learning_settings_as_given(self) -> dict[str, Any]:
        settings = flatten(self)
        if self.model.weights == "auto":  # Runs of the first release have recorded it as unset.
            settings["model.weights"] = None
        return {
            key: value
            for key, value in settings.items()
            if key.startswith(_LEARNING) and key not in _FREE
        }

    def idle_keys(self) -> dict[str, Idle]:
        return {} if self.run.command else idle_keys.of(flatten(self))

    def first_checkpoints(self) -> list[Path]:
        named = [self.model.weights, self.teacher_name and Path(self.teacher_name)]
        return [each for each in named if isinstance(each, Path) and not self.has_checkpoint]

    def check_going_on(self, *, force: bool, has_other_code: bool) -> None:
        """What a light install can't check is left to the job. The run keeps its earlier recipe."""
        before, now = self._learned(), flatten(self)
        if before and self.data.val_fraction and any(before.get(x) != now[x] for x in _HOLDING_OUT):
            raise InputError(
                "data.val_fraction and data.group_by would hold out images that this run has "
                "trained on.\nLeave them as they were, or begin a new run."
            )
        if self.teacher_name not in (
            "",
            before.get("method", {}).get("teacher", self.teacher_name),
        ):
            raise InputError(
                "method.teacher can't change, since the run's checkpoints hold its teacher.\n"
                "Begin a new run, with this one as model.weights."
            )
        with contextlib.suppress(ModuleNotFoundError, MissingPackage):
            if force or has_other_code:
                catalog.load("train.checkpoints.trial:go_on")(self)
            if not force:
                catalog.load("train.data.recognition:check_unchanged")(self)

    def shared_settings(self) -> dict[str, str]:
        """Return what every rank must have alike. Paths may differ between machines."""
        return {
            key: str(value)
            for key, value in flatten(self).items()
            if key.startswith((*_LEARNING, "data.max_bad_fraction", "eval.", "log."))
            and key not in (*_FREE, *_PATHS)
        }

    def fetch_inputs(self) -> None:
        for data in (self.data, *self.eval.sets.values()):
            for location in (data.path, data.val_path):
                if isinstance(location, str) and not data.choices.is_users_own:
                    published.fetch(location)

    def check_before_queue(self) -> None:
        """Build the model and load its first weights, unless the checks of the keys were enough."""
        before, now = self._learned(), flatten(self)
        if any(before.get(key, now[key]) != now[key] for key in ("train.epochs", "train.steps")):
            log.info(
                "The run's length changes. Its learning rate will move smoothly from where it "
                "stopped to the schedule of the new length, and then follow that."
            )
        is_plain = self.train.objective in ("simclr", "supervised") and not (
            self.method or self.views.groups or self.views.transform or self.model.first_weights
        )
        is_plain &= asked_of(self.data, self.views) == "{}" and not self.data.choices.is_users_own
        is_plain &= self.model.backbone in _NEED_NO_TRIAL and not self.eval.sets
        if is_plain and not (self.is_opened_before_the_queue or self._has_more_than_photos):
            return
        try:
            catalog.load("train.checkpoints.trial:build")(self)
        except ModuleNotFoundError as error:
            log.info(f"The job will check and fetch the model, since {error.name} is not here.")

    def check_fit(
        self, nodes: int, per_node: int, sizes_gib: Sequence[int] | None, *, show: bool
    ) -> None:
        if not (sizes_gib or show):
            return
        try:
            check = catalog.load("train.planning.before_queue:check")
        except ModuleNotFoundError as error:
            log.info(f"The job will plan its memory, since {error.name} is not here.")
        else:
            check(self, nodes, per_node, sizes_gib, show=show)

    def check_inputs(self, world_size: int) -> None:
        self._check_batch(world_size)
        if not self._goes_on_with_its_list():
            self._check_reading_keys()
            self._check_images()
        elif self.data.val_path and self.eval.enabled:
            self.check_labels(scoring=True, seen=QuickCheck(self.train.batch_size))
        if self.eval.enabled:
            self.check_sets()
        if isinstance(self.model.weights, Path) and not self.has_checkpoint:
            self._check_weights(self.model.weights)
        if not (self.container.image or self.cluster.python):  # The job has this Python.
            self.check_packages()

    def check_sets(self) -> None:
        best = self.eval.best
        if best and best != "auto" and "/" not in best and self.data.validation is None:
            names = " or ".join(f"{name}/{best}" for name in self.eval.sets)
            advice = f" Did you mean {names}?" if names else ""
            raise InputError(f"eval.best is {best}, but data.val_path is not set.{advice}")
        for each in self.for_each_set():
            with each.with_its_keys():
                each._check_reading_keys()
                each.check_labels(scoring=True)

    def check_labels(self, *, scoring: bool, seen: QuickCheck | None = None) -> None:
        """Raise InputError if labels are needed and missing. `seen` is an earlier check of
        data.path."""
        data = self.data
        checks = {
            "data.path": seen
            or inputs.quick_check("data.path", data.path, "train", 1, self.choices_for("train"))
        }
        if scoring and data.val_path:
            checks["data.val_path"] = inputs.quick_check(
                "data.val_path", data.val_path, "val", 1, self.choices_for("val")
            )
        scores = scoring and bool(data.val_path or data.val_fraction)
        train, val = checks["data.path"], checks.get("data.val_path")
        scores &= not self.scores_masks(has_classes=not (train.unlabelled or train.only_class))
        for key, check in checks.items():
            if check.unlabelled and (self.needs_labels or scores):
                raise self.no_labels(key, check.unlabelled)
        if scores and train.only_class and not self.needs_labels:
            raise self.one_class(train.only_class)
        if val and data.path == data.val_path and val.first and val.first == train.first:
            raise self.nothing_held_out()

    def check_packages(self) -> None:
        catalog.load("train.settings.needs:check_this_python")(self)

    def check_image(self) -> None:
        catalog.load("train.settings.needs:check_image")(self)

    def _learned(self) -> dict[str, Any]:
        """Return the settings that the run's checkpoints were trained with."""
        file = self.run.dir and self.has_checkpoint and RunFolder(self.run.dir).learning
        return dict((files.read_json(file) or {}).get("settings", {})) if file else {}

    @cached_property
    def _has_its_images_elsewhere(self) -> bool:
        before, path = self._learned().get("data.path", ""), self.data.path
        if not (before.startswith("/") and isinstance(path, Path)) or before == str(path):
            return False
        try:
            return bool(catalog.load("train.data.recognition:is_the_same")(self))
        except (ModuleNotFoundError, MissingPackage):  # The job will compare them.
            return True
        except InputError:
            return False

    @cached_property
    def _keys_for_old_guesses(self) -> list[str]:
        """Return the keys that only say what an earlier release guessed when it began this run."""
        before, now = self._learned(), flatten(self)
        unset: tuple[object, ...] = (None, [], ())
        keys = [key for key in _READING if before.get(key) in unset and now[key] not in unset]
        if not (keys and before) or "data.split" in before:  # That release had no such key.
            return []
        try:
            return keys if catalog.load("train.data.recognition:is_as_guessed")(self) else []
        except (ModuleNotFoundError, MissingPackage):  # The job will compare the images.
            return keys
        except InputError:
            return []

    @cached_property
    def is_opened_before_the_queue(self) -> bool:
        """What the labels are, and what is held out, shows only once all images are listed."""
        data = self.data
        if self.has_checkpoint or not isinstance(data.path, Path):
            return False
        if data.tile_size:  # Finding the tiles of all files is work for the job's ranks.
            return False
        if self.train.supervised or data.group_by or data.val_fraction:
            return True
        is_scored = bool(data.val_path) and self.eval.enabled
        is_doubtful = data.has_masks or self.eval.best not in (None, "auto")
        return is_scored and (is_doubtful or data.path.is_file() or self._has_more_than_photos)

    @cached_property
    def _has_more_than_photos(self) -> bool:
        """The axes and the range of other images show only once a few are read."""
        if self.has_checkpoint:
            return False
        if self.data.tile_size:
            return True
        kinds = inputs.kinds_of_files(self.data.path, "train", self.choices_for("train"))
        return not kinds <= {".jpg", ".jpeg", ".png"}

    def _goes_on_with_its_list(self) -> bool:
        """Such a run does not list its images again, so what that would find is of no account."""
        is_same = self._learned().get("data.path") == str(self.data.path)
        is_there = Path(self.data.path).exists() or patterns.is_pattern(Path(self.data.path))
        has_layout = self.run.dir and RunFolder(self.run.dir).layout("train").exists()
        return bool(is_same and (self.kept_index("train") or has_layout) and is_there)

    def _check_reading_keys(self) -> None:
        """The same keys serve both paths, so a key need have an effect on only one."""
        paths: dict[Split, Any] = {"train": self.data.path, "val": self.data.val_path}
        inputs.refuse_idle_keys(paths, self.data.choices)

    def _check_batch(self, world_size: int) -> None:
        batch_size, chunks = self.train.batch_size, self.train.chunks
        if batch_size < world_size:
            raise InputError(
                f"train.batch_size is {batch_size}, fewer than the {world_size} ranks that share "
                "it. It counts the images of all ranks together."
            )
        if batch_size // world_size < chunks:
            least = math.ceil(batch_size / (batch_size // world_size))
            raise InputError(
                f"train.chunk_size is {self.train.chunk_size}, but {world_size} ranks need at "
                f"least {least}. It counts the images of all ranks together."
            )

    def _check_images(self) -> None:
        batch_size = self.train.batch_size
        seen = inputs.quick_check(
            "data.path", self.data.path, "train", batch_size, self.choices_for("train")
        )
        if seen.unopened and not (self.container.image or self.cluster.python):
            raise InputError(f"data.path: {seen.unopened}")
        if seen.unopened:
            log.info("The job will check data.path, since this machine lacks its library.")
        if seen.images < batch_size:
            raise InputError(
                f"train.batch_size is {batch_size}, but data.path has only {seen.images} images."
            )
        self.check_labels(scoring=self.eval.enabled, seen=seen)

    def _check_weights(self, path: Path) -> None:
        if not path.exists():
            hint = path.parent.parent == Path.cwd() and not path.parent.exists()
            raise InputError(
                f"model.weights is {path}, which does not exist."
                + hub_hint(f"{path.parent.name}/{path.name}") * hint
            )
        if not path.is_dir() or (path / "config.json").exists():  # It is Hugging Face's kind.
            return
        if checkpoint_files.is_in_parts(path):
            return
        if not RunFolder(path).saved_steps():
            raise InputError(f"model.weights is {path}, a folder with no checkpoint.")
        learned = files.read_json(RunFolder(path).as_trained().learning) or {}
        theirs, ours = learned.get("settings", {}).get("model.backbone"), self.model.backbone
        # Other libraries' models may have the same weights under another name.
        if theirs != ours and {theirs, ours} <= {*_NEED_NO_TRIAL}:
            raise InputError(f"model.weights is a run of {theirs}. Pass model.backbone={theirs}.")

    def no_labels(self, key: str, why: str) -> InputError:
        if self.needs_labels:
            return InputError(f"train.objective=supervised needs labels, but in {key}, {why}")
        return InputError(
            f"scores need labels, but in {key}, {why}\n"
            f"Point {key} at labelled images. {self._way_out}"
        )

    @property
    def _way_out(self) -> str:
        if self.set_name:
            return "If the labels are in a table or in masks, set data.labels or data.masks."
        key = f"data.{'val_fraction' if self.data.val_fraction else 'val_path'}"
        return f"To train without scores, leave {key} unset. eval.sets can score other images."

    def one_class(self, name: str) -> InputError:
        return InputError(
            f"scores need two classes or more, but every label in data.path is {name}.\n"
            f"{self._way_out}"
        )

    def nothing_held_out(self) -> InputError:
        return InputError(
            "data.path and data.val_path have the same images, so a score would mean nothing.\n"
            "Point data.val_path at other images, or set data.val_fraction in its place."
            + " To train without scores, pass data.val_path=null."
            * (not self.set_name)
        )
