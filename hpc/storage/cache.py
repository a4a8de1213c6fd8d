"""The user's cache holds files that are slow to make. Runs share it, and it may be deleted."""

import hashlib
import os
from pathlib import Path

VARIABLE = "SIMCLR_HPC_CACHE"


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simclr-hpc"


def key(*parts: object) -> str:
    """Return a file name that differs when any part does."""
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:24]
