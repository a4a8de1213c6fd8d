"""The user's cache holds files that are slow to make. Runs share it, and it may be deleted."""

import hashlib
import os
from pathlib import Path

VARIABLE = "SIMCLR_HPC_CACHE"


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).absolute()
    # With no home, this is a folder that can't be made, and the error then has a hint.
    home = os.path.expanduser("~/.cache").replace("~/", "/dev/null/no-home/", 1)
    return Path(os.environ.get("XDG_CACHE_HOME") or home) / "simclr-hpc"


def hint_for(name: object) -> str:
    """Return advice for an error about a file, if that file is in the cache or leads to it."""
    path, cache = Path(str(name)), folder()
    is_ours = path.is_relative_to(cache) or path in cache.parents
    return f"\nThat is the cache. Set {VARIABLE} to a folder that you can write." * is_ours


def key(*parts: object) -> str:
    """Return a file name that differs when any part does."""
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:24]
