"""The run folder: where each file is, and the records that are kept there."""

import contextlib
import json
import re
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, cast

from hpc.errors import FAILED, InputError
from hpc.storage import files, history

FORMAT_VERSION = 1
RUN_DIR_VARIABLE = "SIMCLR_HPC_RUN_DIR"

SUSPECT = ".suspect"
"""An empty file with this ending marks a checkpoint whose weights have exploded."""

State = Literal["pending", "running", "stopped", "completed", "failed", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Status:
    """The content of status.json.

    One process writes it at a time: `submit`, then rank 0, then `finish`.
    """

    format_version: int = FORMAT_VERSION
    state: State = "pending"
    step: int = 0
    total_steps: int | None = None
    restarts: int = 0
    job_id: str | None = None
    reason: str | None = None
    exit_status: int | None = None

    attempt: int = 0
    """The number of the newest attempt, from 1."""

    launch: str | None = None
    """Identifies the start of the ranks that is making that attempt. It is None between attempts.
    """

    master: str | None = None
    """The address and port of that attempt's rank 0. It is None if the ranks have no supervisors.
    """

    faults: int = 0
    """How many attempts in a row have failed without saving a checkpoint later than `fault_step`.
    """

    fault_step: int = 0
    failed_hosts: list[str] = field(default_factory=list)
    """One entry for each fault that was blamed on a node."""

    preemptions: int = 0
    started_at: float | None = None
    """When the first attempt began, in seconds since 1970."""

    gpus: int = 0
    gpu_s: float = 0.0
    counted_at: float | None = None
    """The GPUs of the newest attempt, and the GPU time of all attempts up to this moment."""

    def counted(self, now: float) -> "Status":
        """Add the time since the last count. The caller knows that the job has had its GPUs."""
        used_s = self.gpus * max(0.0, now - (self.counted_at or now))
        return replace(self, gpu_s=round(self.gpu_s + used_s, 2), counted_at=now)

    @property
    def is_final(self) -> bool:
        """Whether only a new submission can make the run go on."""
        return self.state in ("completed", "failed", "cancelled")


@dataclass(frozen=True, kw_only=True)
class Failure:
    """What ended an attempt."""

    cause: str
    rank: int | None = None
    host: str | None = None
    transient: bool = False
    """Whether it is a fault of the machine, which a restart may cure."""

    blames_host: bool = False
    echo: bool = False
    """Whether it is only a consequence of another rank's failure, such as a lost connection."""

    exit_status: int = FAILED

    def __str__(self) -> str:
        who = f"rank {self.rank} on {self.host}: " if self.rank is not None else ""
        return who + self.cause


@dataclass(frozen=True, kw_only=True)
class Best:
    """The content of best.json: the checkpoint that `eval.best` has chosen."""

    format_version: int = FORMAT_VERSION
    step: int
    set: str
    metric: str
    images: str
    """A hash of the images that chose it."""


Step = int | Literal["best"] | None
"""How a user names a checkpoint. None is the newest."""


def _inside(name: str) -> Path:
    """Return a property that gives the path of `name` in its owner's folder."""
    return cast(Path, property(lambda self: self.path / name))


def _steps_in(folder: Path, suffix: str = "") -> set[int]:
    try:  # glob would take a file server's error for an empty folder.
        found = files.names_in(folder)
    except (FileNotFoundError, NotADirectoryError):
        return set()
    names = (re.fullmatch(rf"step-(\d+){re.escape(suffix)}", name) for name in found)
    return {int(name[1]) for name in names if name}


@dataclass(frozen=True)
class Attempt:
    """The logs and records of one start of the ranks."""

    path: Path
    ranks = _inside("ranks.json")
    _failure = _inside("failure.json")

    @property
    def run(self) -> Path:
        return self.path.parent.parent

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def witness(self, rank: int) -> None:
        """Note that a rank's supervisor was alive when the attempt began to end."""
        with contextlib.suppress(OSError):
            (self.path / "witnesses").mkdir(exist_ok=True)
            (self.path / "witnesses" / str(rank)).touch()

    def witnesses(self) -> set[int]:
        return {int(file.name) for file in self.path.glob("witnesses/*")}

    def failure(self) -> Failure | None:
        files.refresh(self.path)
        try:
            return files.to_dataclass(Failure, json.loads(self._failure.read_bytes()))
        except (OSError, ValueError):  # ValueError: it is being written just now
            return None

    def report(self, failure: Failure) -> bool:
        """Record a failure, unless one is recorded already. Return whether this was the first."""
        try:
            self.path.mkdir(exist_ok=True)
            files.create(self._failure, json.dumps(asdict(failure), indent=2))
        except FileExistsError:
            return False
        except OSError:  # The failure then goes to the job's log alone.
            pass
        return True

    def note_exit(self, rank: int, exit_status: int) -> None:
        """Note that a rank has completed or stopped. An empty file fits on a full disk."""
        (self.path / "exits").mkdir(exist_ok=True)
        (self.path / "exits" / f"{rank}.{exit_status}").touch()

    def exit_status(self, world_size: int | None = None) -> int | None:
        """Return the highest, once every rank has completed or stopped."""
        exits = [int(file.suffix[1:]) for file in self.path.glob("exits/*")]
        ranks = world_size or len(list(self.path.glob("rank-*.log")))
        return max(exits) if len(exits) == ranks > 0 else None


@dataclass(frozen=True)
class RunFolder:
    """docs/reference/run-folder.md describes each of these files."""

    path: Path

    config = _inside("config.yaml")
    private = _inside("private.yaml")  # the keys of the recipe that may hold a secret
    script = _inside("job.sbatch")
    code = _inside("code")
    status_file = _inside("status.json")
    cancel_request = _inside("cancel")
    metrics = _inside("metrics.jsonl")
    scores = _inside("eval.json")
    kept_scores = _inside("scores")
    best_file = _inside("best.json")
    settings = _inside("settings.json")  # the recipe again, in a form that is quick to read
    report = _inside("report.html")
    bad_files = _inside("bad-files.jsonl")
    kept = _inside("kept")  # an empty file for each checkpoint that is never removed
    earlier = _inside("earlier")  # the run's records from before each --force
    logs = _inside("logs")
    tensorboard = _inside("tensorboard")
    job_log = _inside("logs/job.log")  # the output of the batch script, srun and the supervisors
    learning = _inside("learning.json")  # the settings and data that trained the checkpoints
    backend = _inside("data/backend.json")  # the backend that has rendered the views
    release = _inside("data/release.json")  # what the run took over from a released model
    teacher = _inside("data/teacher.json")  # how to build and feed the model that it distils
    medical = _inside("data/medical")  # an empty file, if one of eval.sets is of patients
    measured = _inside("data/measured.json")  # the ranges and statistics of the images and labels
    schedule = _inside("data/schedule.json")  # the learning rates that the run has followed
    sample = _inside("data/sample.json")  # a hash of some images, to know them at another path
    sides = _inside("data/split.json")  # the images that data.val_fraction holds out
    tracking = _inside("tracking.json")  # the id by which trackers know the run

    @property
    def checkpoints(self) -> Path:
        """The records from before a --force share the run's own."""
        is_earlier = re.fullmatch(r"earlier/step-\d+", "/".join(self.path.parts[-2:]))
        return (self.path.parent.parent if is_earlier else self.path) / "checkpoints"

    @classmethod
    def existing(cls, path: Path) -> Self:
        folder = cls(path.absolute())
        if not folder.status_file.exists():
            inside = cls.inside(path)
            hint = f" Name one of those in it, such as {inside[0].path}." if inside else ""
            raise InputError(f"{path} is not a run folder: it has no status.json.{hint}")
        return folder

    @classmethod
    def inside(cls, path: Path) -> list[Self]:
        """Return the runs in a folder of runs, such as a sweep's."""
        return [cls(file.parent.absolute()) for file in sorted(path.glob("*/status.json"))]

    @classmethod
    def holding(cls, file: Path) -> tuple[Self, int] | None:
        """Return the run and the step of a file, if it is a run's checkpoint."""
        real = file.resolve()
        run, step = cls(real.parent.parent), re.search(r"\d+", real.name)
        is_one = step and real == run.checkpoint(int(step[0])) and run.status_file.exists()
        return (run, int(step[0])) if step and is_one else None

    def index(self, split: str) -> Path:
        """Return the file that lists the images that the run started with."""
        return self.path / "data" / f"{split}.index"

    def layout(self, split: str) -> Path:
        """Return the file that says which of a store's arrays the run reads."""
        return self.path / "data" / f"{split}.layout.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.pt"

    def saved_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first.

        Step 0 is not among them. `eval.best` saves it as a candidate, and no run resumes from it.
        """
        return sorted(_steps_in(self.checkpoints, ".pt") - {0})

    def best(self) -> Best | None:
        """A user's own program may keep another best.json here."""
        with contextlib.suppress(FileNotFoundError, PermissionError, ValueError, TypeError):
            best = files.to_dataclass(Best, dict(json.loads(self.best_file.read_bytes())))
            files.check_version(self.best_file, best.format_version, FORMAT_VERSION)
            return best
        return None

    def keep_for_good(self, step: int) -> None:
        self.kept.mkdir(exist_ok=True)
        (self.kept / self.checkpoint(step).stem).touch()

    def kept_steps(self) -> set[int]:
        return _steps_in(self.kept) | ({best.step} if (best := self.best()) else set())

    def forced_steps(self) -> list[int]:
        """Return the steps from which the run went on with --force."""
        return sorted(_steps_in(self.earlier))

    def before_force(self, step: int) -> "RunFolder":
        return RunFolder(self.earlier / self.checkpoint(step).stem)

    def as_trained(self, step: int | None = None) -> "RunFolder":
        """Return the folder with the recipe that trained a checkpoint, by default the newest."""
        step = max(self.saved_steps(), default=None) if step is None else step
        later = [forced for forced in self.forced_steps() if step is not None and forced >= step]
        return self.before_force(later[0]) if later else self

    def own_files(self) -> list[Path]:
        """Return every file and folder that a run may write, except for its logs."""
        named = [getattr(self, name) for name, x in vars(RunFolder).items() if type(x) is property]
        by_split = [of(split) for of in (self.index, self.layout) for split in ("train", "val")]
        found = [*named, *by_split, *self.path.glob("code.[0-9]*")]
        return [path for path in found if not path.is_relative_to(self.logs)]

    def require_checkpoint(self, step: Step = None) -> int | None:
        """Return the step's number, or None for the newest."""
        saved = self.saved_steps()
        if not saved:
            raise InputError(f"{self.path} has no checkpoint yet.")
        if step == "best":
            if not (best := self.best()):
                raise InputError(f"{self.path} has no best checkpoint. A run needs eval.best.")
            step = best.step
        if step is not None and step not in saved and (step or not self.checkpoint(0).exists()):
            raise InputError(f"{self.path} has no checkpoint of step {step}. It has: {saved}.")
        return step

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.logs / f"attempt-{number:03d}")

    def status(self) -> Status:
        return files.to_dataclass(Status, files.read_versioned(self.status_file, FORMAT_VERSION))

    def write_status(self, status: Status) -> Status:
        files.write_json(self.status_file, asdict(status))
        return status

    def update_status(self, **changes: Any) -> Status:
        status = self.status()
        is_same_attempt = status.state == "running" and "attempt" not in changes
        status = status.counted(time.time()) if is_same_attempt else status
        return self.write_status(replace(status, **changes))

    def recent_metrics(self) -> list[dict[str, Any]]:
        return [*history.latest(self.metrics)][::-1]
