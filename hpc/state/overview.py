"""Many runs at once: how they differ, how they score and what they cost."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpc import catalog
from hpc.errors import InputError
from hpc.scheduler import slurm
from hpc.settings import private, schema
from hpc.state import live_status, metric_names, ownership, scores, snapshot
from hpc.state.scores import Score
from hpc.storage import files, history
from hpc.storage.runfolder import RunFolder, Status

_NO_DIFFERENCE = ("run.dir", "run.name", "format_version", "eval.sets")


@dataclass(frozen=True, kw_only=True)
class Row:
    """A run, or a baseline, which has only a name and a score."""

    name: str
    folder: RunFolder | None = None
    status: Status | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that differ among the runs."""

    loss: float | None = None
    score: Score | None = None
    basis: str = ""
    """A letter. Scores with the same one can be compared."""

    gpu_hours: float | None = None
    size: int = 0

    @property
    def merit(self) -> float | None:
        """The main score, signed so that higher is better."""
        key = metric_names.main_key(self.score or {})
        return metric_names.sign(key) * self.score[key] if self.score and key else None


def runs_in(folder: Path, depth: int = 2) -> Iterator[RunFolder]:
    """Yield the runs in a folder, and in its sweeps. Another user's folder may be closed."""
    with contextlib.suppress(OSError):
        for inside in sorted(folder.absolute().iterdir()):
            if os.path.isfile(f"{inside}/status.json"):  # noqa: PTH113
                yield RunFolder(inside)
            elif depth > 1:
                yield from runs_in(inside, depth - 1)


def statuses(folders: Sequence[RunFolder]) -> list[Status]:
    """Return each run's current status. Slurm is asked once, and only about unfinished ones."""
    written = [_or_why_not(RunFolder.status, folder) for folder in folders]
    open_ = [folder for folder, status in zip(folders, written, strict=True) if not status.is_final]
    jobs = []
    for folder in open_:
        with contextlib.suppress(OSError):
            if (owner := ownership.current(folder)) and owner.job_id:
                jobs.append((owner.job_id, owner.cluster))
    with slurm.asked_at_once(jobs):
        return [
            status if status.is_final else _or_why_not(live_status.current, folder)
            for folder, status in zip(folders, written, strict=True)
        ]


def rows(top: Path, folders: Sequence[RunFolder], now: Sequence[Status]) -> list[Row]:
    baselines = scores.baselines(top)
    settings = [settings_of(_as_trained(folder)) for folder in folders]
    every = [
        [scores.with_settings(score, own) for score in scores.of_run(folder)]
        for folder, own in zip(folders, settings, strict=True)
    ]
    chosen, letters = scores.side_by_side([*every, *baselines.values()])
    found = [
        Row(
            name=str(folder.path).removeprefix(f"{top.absolute()}/"),
            folder=folder,
            status=status,
            settings=own,
            loss=_last_loss(folder),
            gpu_hours=gpu_hours(status),
            size=size_of(folder),
        )
        for folder, status, own in zip(folders, now, _differences(folders, settings), strict=True)
    ]
    found += [Row(name=name) for name in baselines]
    return [
        replace(row, score=score, basis=letters[scores.basis(score)]) if score else row
        for row, score in zip(found, chosen, strict=True)
    ]


def legend(found: Sequence[Row]) -> list[str]:
    """Say what the scores were measured on."""
    examples = dict(sorted({row.basis: row.score for row in found if row.score}.items()))
    if len(examples) < 2:
        return [f"The scores are {scores.basis_in_words(each)}." for each in examples.values()]
    lines = [f"({letter}) {scores.basis_in_words(each)}" for letter, each in examples.items()]
    return ["Only scores with the same letter are ranked together:", *lines]


def gpu_hours(status: Status) -> float | None:
    """A run from before they were counted has none."""
    if status.started_at is None:
        return None
    return (status.counted(time.time()) if status.state == "running" else status).gpu_s / 3600


def size_of(folder: RunFolder) -> int:
    """The copy of the code has hundreds of files, so its recorded size is used."""
    with contextlib.suppress(OSError, InputError, KeyError, TypeError):
        code: int = files.read_json(folder.code / snapshot.RECORD)["bytes"]
        return code + _bytes_under(str(folder.path), but=folder.code.name)
    return _bytes_under(str(folder.path))


def in_units(size: float) -> str:
    units = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}
    name = next((name for name, unit in units.items() if size >= unit), "kB")
    return f"{size / units[name]:.{int(size < 10 * units[name])}f} {name}"


def as_text(value: Any) -> str:
    """Write a setting as an override would have it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _bytes_under(folder: str, but: str = "") -> int:
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                total += entry.stat(follow_symlinks=False).st_size
            elif entry.name != but:
                total += _bytes_under(entry.path)
    return total


def _or_why_not(read: Any, folder: RunFolder) -> Status:
    try:
        status: Status = read(folder)
    except InputError as error:
        return Status(state="failed", reason=str(error))
    except OSError as error:
        with contextlib.suppress(OSError):
            return replace(folder.status(), reason=f"as last written: {error.strerror}")
        return Status(state="failed", reason=f"its status can't be read: {error.strerror}")
    return status


def _last_loss(folder: RunFolder) -> float | None:
    with contextlib.suppress(OSError):
        for line in history.latest(folder.metrics):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return float(line["loss"])
    return None


def _differences(folders: Sequence[RunFolder], every: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return for each run its settings, and the other facts, in which the runs differ."""
    found = _differing_settings(every)
    facts = [_facts(folder) if own else {} for folder, own in zip(folders, every, strict=True)]
    for name in dict.fromkeys(name for own in facts for name in own):
        values = list(dict.fromkeys(own[name] for own in facts if name in own))
        is_told = name == "images" and len({own.get("data.path") for own in every if own}) >= len(
            values
        )
        for own, fact in zip(found, facts, strict=True):
            if name in fact and values[1:] and not is_told:
                own[name] = f"#{values.index(fact[name]) + 1}" if name == "private" else fact[name]
    return found


def _facts(folder: RunFolder) -> dict[str, Any]:
    """Runs with the same recipe can still differ in these, and are then not repeats of one run."""
    facts: dict[str, Any] = {"private": files.read_or_empty(folder.private)}
    with contextlib.suppress(OSError, InputError):
        facts["forced-at"] = ",".join(map(str, folder.forced_steps())) or "never"
        facts["code"] = snapshot.code_of(folder)
        learned = (files.read_json(folder.learning) or {}).get("settings", {})
        facts["images"] = learned.get("data.path's list of images")
    return {name: fact for name, fact in facts.items() if fact is not None}


def _differing_settings(every: list[dict[str, Any]]) -> list[dict[str, Any]]:
    defaults = schema.flatten(catalog.load(catalog.RECIPE_CLASS)())
    known = [defaults | own for own in every if own]
    keys = [key for key in defaults if any(own[key] != known[0][key] for own in known)]
    keys = [key for key in keys if key not in _NO_DIFFERENCE]
    tables = [key for key in keys if isinstance(defaults[key], dict)]
    inner = {
        key: [
            name
            for name in sorted({name for own in known for name in own[key]})
            if any(own[key].get(name) != known[0][key].get(name) for own in known)
        ]
        for key in tables
    }

    def of(own: dict[str, Any]) -> dict[str, Any]:
        plain = {key: own.get(key, defaults[key]) for key in keys if key not in tables}
        return plain | {f"{k}.{n}": own.get(k, {}).get(n) for k in tables for n in inner[k]}

    return [of(own) if own else {} for own in every]


def _as_trained(folder: RunFolder) -> RunFolder:
    """A run is shown with its earlier settings until those of a --force have trained it."""
    return folder.as_trained() if os.path.exists(folder.earlier) else folder  # noqa: PTH110


def settings_of(folder: RunFolder) -> dict[str, Any]:
    """Parsing config.yaml would take ten times as long. An older run has its learning settings."""
    for file in (folder.settings, folder.learning):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return private.without_secrets(json.loads(file.read_bytes())["settings"])
    return {}
