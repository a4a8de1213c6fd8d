"""Checking `--out`. A command replaces a file only if it is of that command's own making."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from hpc.errors import InputError
from hpc.storage.runfolder import RunFolder


def check(out: Path, is_replaceable: Callable[[Path], bool], *suffixes: str) -> None:
    if suffixes and out.suffix.lower() not in suffixes:
        raise InputError(f"{out} must end in {' or '.join(suffixes)}.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file.")
    if not out.absolute().parent.is_dir():
        raise InputError(f"{out} can't be written, because {out.parent} is not a folder.")
    check_nothing_is_lost(out, is_replaceable)


def check_nothing_is_lost(out: Path, is_replaceable: Callable[[Path], bool]) -> None:
    real = out.resolve()
    for run in (RunFolder(path) for path in real.parents if RunFolder(path).status_file.exists()):
        own = (path for path in run.own_files() if path not in (run.report, run.scores))
        if any(map(real.is_relative_to, own)):
            raise InputError(f"{out} belongs to the run {run.path}. Choose another name.")
    if not os.path.lexists(out):
        return
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile):
        if is_replaceable(out):
            return
    raise InputError(
        f"{out} exists, and this command could not make it again.\n"
        "Choose another name, or remove it first."
    )


def is_scores(file: Path) -> bool:
    return {"format_version", "step", "bank_images"} <= _in_any_set(json.loads(file.read_bytes()))


def is_features(file: Path) -> bool:
    of_tiles = {"files", "coords", "planes"}
    return _arrays_in(file) - of_tiles == {"features", "names", "labels", "classes"}


def is_predictions(file: Path) -> bool:
    answers = (_in_any_set(_arrays_in(file)) - {"labels"}) ^ {"names", "classes"}
    kinds = {name.removesuffix("_class").removesuffix("_pixels") for name in answers}
    return bool(kinds) and kinds <= {"knn", "linear", "classifier", "right", "true", "predicted"}


def _in_any_set(keys: Iterable[str]) -> set[str]:
    return {key.rpartition("/")[2] for key in keys}


def _arrays_in(file: Path) -> set[str]:
    with zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}
