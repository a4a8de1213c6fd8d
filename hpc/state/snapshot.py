"""The copy of the code that a run uses, so that editing the checkout can't change a queued job."""

import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpc import __version__, catalog
from hpc.errors import InputError
from hpc.node import container
from hpc.settings.config import Recipe, RunConfig
from hpc.storage import files
from hpc.storage.runfolder import FORMAT_VERSION, RunFolder

log = logging.getLogger(__name__)

MAX_USER_BYTES = 100_000_000
USER_FOLDER, ELSEWHERE = "user", "elsewhere"
RECORD = "snapshot.json"
_SKIPPED = ("__pycache__", "lost+found")


def take(recipe: Recipe, folder: RunFolder) -> None:
    """Copy the code to `code/`. An earlier snapshot is kept as `code.1`, `code.2` and so on."""
    fresh = folder.path / f".code{files.PARTIAL}"
    shutil.rmtree(fresh, ignore_errors=True)
    home = _home_for(recipe, folder)
    copies = {
        file: file.relative_to(catalog.ROOT)
        for package in catalog.PACKAGES
        for file in _files_under(catalog.ROOT / package)
    }
    for gone in (path for path in recipe.run.code if not path.exists()):
        if kept := _kept_copy(recipe.run, gone):
            log.info(f"run.code has {gone}, which is not here, so the run keeps its own copy.")
            copies |= {file: file.relative_to(folder.code) for file in _files_under(kept)}
            home = working_folder(folder)
    copies |= {file: _place_of(file, home) for file in user_files(recipe)}
    for source, name in copies.items():
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(source, fresh / name)
        except OSError as error:
            shutil.rmtree(fresh, ignore_errors=True)
            error.filename = str(folder.path if os.access(source, os.R_OK) else source)
            raise
    record = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "git": _git_state(),
        "working_folder": str(home),
        "bytes": sum((fresh / name).stat().st_size for name in copies.values()),
        "code": _with_earlier_code(folder, _hash_of(fresh)),
        "command": list(recipe.run.command),
        "image": container.identity(recipe.container),
    }
    files.write_json(fresh / RECORD, record)

    if folder.code.exists():
        names = (folder.path / f"code.{number}" for number in itertools.count(1))
        kept = folder.code.rename(next(name for name in names if not name.exists()))
        log.info(f"Took a new snapshot of the code. The one before is kept in {kept}.")
    fresh.rename(folder.code)


def user_files(recipe: Recipe) -> list[Path]:
    """Return the files of `run.code`."""
    found = []
    size = 0
    for path in recipe.run.code:
        if not (path.exists() or _kept_copy(recipe.run, path)):
            raise InputError(f"run.code has {path}, which does not exist.")
        for file in _files_under(path):
            size += file.stat().st_size
            if size > MAX_USER_BYTES:
                raise InputError(
                    f"run.code comes to over {MAX_USER_BYTES // 10**6} MB, at {file}. "
                    "List only the code, and not data or weights."
                )
            found.append(file)
    return found


def has_other_user_code(recipe: Recipe, folder: RunFolder) -> bool:
    """Whether a file of `run.code` differs from the run's copy of it."""
    run = recipe.in_folder(folder.path).run
    copies = ((file, _kept_copy(run, file)) for file in user_files(recipe))
    return any(copy and copy.read_bytes() != file.read_bytes() for file, copy in copies)


def working_folder(folder: RunFolder) -> Path:
    """Return the folder at which the relative paths in `run.command` start."""
    return Path(files.read_json(folder.code / RECORD)["working_folder"])


def _home_for(recipe: Recipe, folder: RunFolder) -> Path:
    """Return the working folder. A command that is submitted again keeps its first one."""
    before = files.read_json(folder.code / RECORD)
    same = before and recipe.run.command and before["command"] == list(recipe.run.command)
    return working_folder(folder) if same and working_folder(folder).is_dir() else Path.cwd()


def in_snapshot(folder: RunFolder, word: str) -> str:
    """If an argument of `run.command` names a file of `run.code`, return the path of its copy."""
    home = working_folder(folder)
    copy = folder.code / _place_of(home / word, home)
    return str(copy) if os.path.isfile(copy) else word  # noqa: PTH113 (takes words of any length)


def user_root(folder: RunFolder) -> Path:
    """Return the snapshot's copy of the working folder."""
    return folder.code / USER_FOLDER


def import_roots(run: RunConfig) -> list[Path]:
    """Return the folders in which to look for the modules of `run.code`.

    They are in the run's snapshot. Before it has one, they are the originals.
    """
    copies = [_kept_copy(run, path) for path in run.code]
    if run.dir and any(copies):
        return [user_root(RunFolder(run.dir)), *(copy.parent for copy in copies if copy)]
    return [Path.cwd(), *(path.parent for path in run.code)] if run.code else []


def taken_at(run: RunConfig) -> int | None:
    record = run.dir and RunFolder(run.dir).code / RECORD
    return record.stat().st_mtime_ns if record and record.exists() else None


def _kept_copy(run: RunConfig, path: Path) -> Path | None:
    if not (run.dir and taken_at(run)):
        return None
    folder = RunFolder(run.dir)
    copy = folder.code / _place_of(path, working_folder(folder))
    return copy if copy.exists() else None


def fingerprint() -> str:
    """Return a hash of the code that is running."""
    digest = hashlib.sha256()
    for package in catalog.PACKAGES:
        for file in sorted((catalog.ROOT / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def code_of(folder: RunFolder) -> str | None:
    """Return a hash of each version of the code that has trained a run, with the user's own."""
    if not (record := files.read_json(folder.code / RECORD)):
        return None
    return str(record.get("code") or _hash_of(folder.code))  # An older record has none.


def _with_earlier_code(folder: RunFolder, code: str) -> str:
    earlier = code_of(folder) if folder.saved_steps() else None
    return code if not earlier else earlier if earlier.endswith(code) else f"{earlier}+{code}"


def _hash_of(snapshot: Path) -> str:
    """Of our own packages only the Python counts. A file's place does not, since runs move."""
    ours = (
        file for package in catalog.PACKAGES for file in sorted(snapshot.glob(f"{package}/**/*.py"))
    )
    theirs = (file for name in (USER_FOLDER, ELSEWHERE) for file in _files_under(snapshot / name))
    digest = hashlib.sha256()
    for file in itertools.chain(ours, theirs):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def _place_of(file: Path, home: Path) -> Path:
    file = Path(os.path.normpath(file))
    if file.is_relative_to(home):
        return USER_FOLDER / file.relative_to(home)
    return ELSEWHERE / file.relative_to(file.anchor)


def _files_under(path: Path) -> Iterator[Path]:
    """Yield the files to copy. Skip hidden files, caches, virtual environments and runs."""
    if path.is_file():
        yield path
    elif path.is_dir() and not any(
        (path / mark).exists() for mark in ("pyvenv.cfg", "logs/owners")
    ):
        for child in sorted(path.iterdir()):
            loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not (child.name.startswith(".") or child.name in _SKIPPED or loops):
                yield from _files_under(child)


def _git_state() -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(catalog.ROOT), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    if (catalog.ROOT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            changes = git("status", "--porcelain", "--", *catalog.PACKAGES)
            return {"commit": git("rev-parse", "HEAD"), "modified": bool(changes)}
    return None
