"""Every score of a run is kept, with what it was measured on. Only those alike are compared."""

import contextlib
import itertools
import json
import os
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpc.state.metric_names import main_key
from hpc.storage import files
from hpc.storage.runfolder import Best, RunFolder

Score = Mapping[str, Any]
"""The scores of one step on one set."""

Record = Mapping[str, Any]
"""The content of eval.json, which has every set. The kept ones lack its details."""

_LEFT_OUT = {
    "bad_images": "bad",
    "unlabelled_images": "unlabelled",
    "other_class_images": "of a class that the bank lacks",
    "shared_images": "that are in both the training and the validation images",
}


def keep(folder: RunFolder, score: Record, *, as_newest: bool) -> Path:
    """Add a score to the run's own, and return its file. eval.json has the newest in full."""
    if as_newest and not folder.kept_scores.exists() and (older := files.read_json(folder.scores)):
        keep(folder, older, as_newest=False)  # It is from before scores were kept.
    folder.kept_scores.mkdir(exist_ok=True)
    brief = {key: value for key, value in score.items() if not key.endswith("details")}
    paths = (folder.kept_scores / f"step-{score['step']:08d}-{n}.json" for n in itertools.count(1))
    path = next(path for path in paths if files.read_json(path) in (None, brief))
    files.write_json(path, brief)
    if as_newest:
        files.write_json(folder.scores, score)
    return folder.scores if as_newest else path


def by_set(record: Record) -> dict[str, dict[str, Any]]:
    """Divide a record, or a line of metrics. The set of data.val_path has the name ""."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in record.items():
        name, _, own = key.rpartition("/")
        found.setdefault(name, {"set": name, "step": record.get("step")})[own] = value
    return {name: own for name, own in found.items() if name or len(found) == 1 or "images" in own}


def in_set(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a set's values under the keys that they have in a record."""
    return {f"{name}/{key}" if name else key: value for key, value in values.items()}


def of_run(folder: RunFolder) -> list[Score]:
    """Return the scores by step. The folder is listed by hand, which is quick for many runs."""
    try:
        names = sorted(os.listdir(folder.kept_scores))  # noqa: PTH208
    except OSError:
        return _read([folder.scores])
    found = _read([folder.kept_scores / name for name in names if name.startswith("step-")])
    best = folder.best()
    return [{**x, "chose_checkpoint": True} if has_chosen(x, best) else x for x in found]


def has_chosen(score: Score, best: Best | None) -> bool:
    """Whether a score is of the best checkpoint, on the images that made it the best."""
    return best is not None and (best.step, best.images) == (score["step"], images_of(score))


def images_of(score: Score) -> str:
    """Return the hash of the scored images and their labels, without the bank's."""
    return str(score.get("measured_on", {}).get("fingerprint", "")).partition("-")[0]


def baselines(folder: Path) -> dict[str, list[Score]]:
    """Return the scores that `evaluate --out` has put beside a sweep's runs, by name."""
    found = {file.stem: _read([file]) for file in sorted(folder.glob("*.json"))}
    return {name: own for name, own in found.items() if own and "measured_on" in own[0]}


def basis(score: Score) -> tuple[Any, ...]:
    """Two scores can be compared if this is equal."""
    where = score.get("measured_on", {})
    images = where.get("fingerprint") or (where.get("train"), where.get("val"))
    counts = score.get("images"), score.get("bank_images")
    return score.get("set", ""), images, where.get("view"), *counts, main_key(score)


def with_settings(score: Score, settings: Mapping[str, Any]) -> Score:
    """An older score does not say all that it was measured on. Its run's recipe tells the rest."""
    if "view" in (where := score.get("measured_on", {})) or "views.size" not in settings:
        return score
    path, view = settings["data.path"], (settings["views.size"], settings.get("views.eval_crop", 1))
    told = {"train": path, "val": settings.get("data.val_path") or path}
    return {**score, "measured_on": told | where | {"view": crop_in_words(*view)}}


def crop_in_words(size: int, share: Any) -> str:
    if share == "whole":
        return f"{size} px, stretched from the whole image"
    return f"{size} px, from the central {100 * share:g}%"


def basis_in_words(score: Score) -> str:
    where = score.get("measured_on", {})
    text = f"on {score.get('images', 0):,} images" + (f" of {where['val']}" if where else "")
    if (groups := score.get("groups")) and groups < score["images"]:
        text += f" in {groups:,} groups" if groups > 1 else " in one group, which gives no interval"
    if score.get("bank_images"):
        text += f", with a bank of {score['bank_images']:,}"
        text += f" of {where['train']}" if where else ""
    text += f", ignoring {where['ignored']}" if "ignored" in where else ""
    text += f", seen as {where['view']}" if "view" in where else ""
    return text + (f", by the {where['network']}" if "network" in where else "")


def left_out_in_words(score: Score) -> str:
    """Return a clause to follow a score, or "" if all images were scored and are unseen."""
    said = [f"{score[key]:,} {kind}" for key, kind in _LEFT_OUT.items() if score.get(key)]
    text = f"; images left out: {', '.join(said)}" if said else ""
    if count := score.get("pretrained_images"):
        text += f"; the run has trained on {count:,} of the scored images, without their labels"
    return text


def side_by_side(runs: Sequence[Sequence[Score]]) -> tuple[list[Score | None], dict[Any, str]]:
    """Choose a score for each run: its latest on the basis that most runs share.

    Also return a letter for each basis among the chosen, with "a" for the commonest.
    """
    latest = [{basis(score): score for score in own} for own in runs]
    counts = Counter(each for own in latest for each in own)

    def preference(score: Score) -> tuple[int, int, bool, int]:
        is_own = not score.get("set")
        return counts[basis(score)], score["step"], is_own, score.get("bank_images", 0)

    chosen = [max(own.values(), key=preference, default=None) for own in latest]
    shown = Counter(basis(score) for score in chosen if score)
    letters = itertools.chain(string.ascii_lowercase, map(str, itertools.count(27)))
    return chosen, {each: next(letters) for each, _ in shown.most_common()}


def _read(paths: Sequence[Path]) -> list[Score]:
    found: list[Score] = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(score := json.loads(path.read_bytes()), dict) and "step" in score:
                found += by_set(score).values()
    return found
