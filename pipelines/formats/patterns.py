"""Paths that stand for several files: globs, and braces such as shard-{000..099}.tar."""

import glob
import re
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from hpc.errors import InputError
from pipelines.formats.names import base

MOST_FILES = 1_000_000


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?{[]", str(path))) and not path.exists()


def expand(path: Path) -> list[Path]:
    top = base(path)
    try:
        patterns = list(islice(braceexpand(str(path.relative_to(top))), MOST_FILES + 1))
    except ValueError:
        raise InputError(f"{path} does not exist, and its braces don't pair up.") from None
    if len(patterns) > MOST_FILES:
        raise InputError(f"{path} stands for over {MOST_FILES:,} files.")
    found = []
    for pattern in patterns:
        matches = sorted(glob.glob(pattern, root_dir=top, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"{top / pattern} does not exist.")
        found += [top / name for name in matches]
    return found
