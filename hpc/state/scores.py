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

from hpc.storage import files
from hpc.storage.runfolder import RunFolder

Score = Mapping[str, Any]
"""The content of eval.json. The kept ones lack its details."""

MAIN = {"top1": 1, "linear_top1": 1, "knn_top1": 1, "average_precision": 1, "rmse": -1}
"""Runs are ranked by the first of these that a score has. With -1, lower is better."""

_LEFT_OUT = {
    "bad_images": "bad",
    "unlabelled_images": "unlabelled",
    "other_class_images": "of a class that data.path lacks",
    "shared_images": "that are in both data.path and data.val_path",
}


def keep(folder: RunFolder, score: Score, *, as_newest: bool) -> Path:
    """Add a score to the run's own, and return its file. eval.json has the newest in full."""
    if as_newest and not folder.kept_scores.exists() and (older := files.read_json(folder.scores)):
        keep(folder, older, as_newest=False)  # It is from before scores were kept.
    folder.kept_scores.mkdir(exist_ok=True)
    brief = {key: value for key, value in score.items() if key != "details"}
    paths = (folder.kept_scores / f"step-{score['step']:08d}-{n}.json" for n in itertools.count(1))
    path = next(path for path in paths if files.read_json(path) in (None, brief))
    files.write_json(path, brief)
    if as_newest:
        files.write_json(folder.scores, score)
    return folder.scores if as_newest else path


def of_run(folder: RunFolder) -> list[Score]:
    """Return the scores by step. The folder is listed by hand, which is quick for many runs."""
    try:
        names = sorted(os.listdir(folder.kept_scores))  # noqa: PTH208
    except OSError:
        return _read([folder.scores])
    return _read([folder.kept_scores / name for name in names if name.startswith("step-")])


def baselines(folder: Path) -> dict[str, Score]:
    """Return the scores that `evaluate --out` has put beside a sweep's runs, by name."""
    found = {file.stem: _read([file]) for file in sorted(folder.glob("*.json"))}
    return {name: own[0] for name, own in found.items() if own and "measured_on" in own[0]}


def basis(score: Score) -> tuple[Any, ...]:
    """Two scores can be compared if this is equal."""
    where = score.get("measured_on", {})
    images = where.get("fingerprint") or (where.get("train"), where.get("val"))
    return images, where.get("view"), score.get("images"), score.get("bank_images"), main_key(score)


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


def main_key(score: Score) -> str | None:
    return next((key for key in MAIN if key in score), None)


def basis_in_words(score: Score) -> str:
    where = score.get("measured_on", {})
    text = f"on {score.get('images', 0):,} images" + (f" of {where['val']}" if where else "")
    if score.get("bank_images"):
        text += f", with a bank of {score['bank_images']:,}"
        text += f" of {where['train']}" if where else ""
    text += f", seen as {where['view']}" if "view" in where else ""
    return text + (f", by the {where['network']}" if "network" in where else "")


def left_out_in_words(score: Score) -> str:
    """Return a clause to follow a score, or "" if no image was left out."""
    said = [f"{score[key]:,} {kind}" for key, kind in _LEFT_OUT.items() if score.get(key)]
    return f"; images left out: {', '.join(said)}" if said else ""


def side_by_side(runs: Sequence[Sequence[Score]]) -> tuple[list[Score | None], dict[Any, str]]:
    """Choose a score for each run: its latest on the basis that most runs share.

    Also return a letter for each basis among the chosen, with "a" for the commonest.
    """
    latest = [{basis(score): score for score in own} for own in runs]
    counts = Counter(each for own in latest for each in own)

    def preference(score: Score) -> tuple[int, int, int]:
        return counts[basis(score)], score["step"], score.get("bank_images", 0)

    chosen = [max(own.values(), key=preference, default=None) for own in latest]
    shown = Counter(basis(score) for score in chosen if score)
    letters = itertools.chain(string.ascii_lowercase, map(str, itertools.count(27)))
    return chosen, {each: next(letters) for each, _ in shown.most_common()}


def _read(paths: Sequence[Path]) -> list[Score]:
    found: list[Score] = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if isinstance(score := json.loads(path.read_bytes()), dict) and "step" in score:
                found.append(score)
    return found
