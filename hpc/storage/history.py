"""Reading metrics.jsonl in time and memory that hardly grow with the length of the run."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

Line = dict[str, Any]

MOST_LINES = 10_000
PIECE_BYTES = 2**20

_SCORES, _START, _HEALTH = b'bank_images":', b'"startup_s":', b'"effective_rank":'


def cut_after(file: Path, step: int) -> None:
    """Remove the lines of later steps, and a last line that was only partly written."""
    with file.open("ab+") as lines:
        end = lines.tell()
        for start, line in _backwards(lines, end, PIECE_BYTES):
            if step and line.endswith(b"\n") and (parsed(line) or {}).get("step", step + 1) <= step:
                break
            end = start
        lines.truncate(end)


def latest(file: Path) -> Iterator[Line]:
    """Yield the last 100 lines, newest first. One that is longer than 16 kB is skipped."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        last = itertools.islice(_backwards(lines, lines.seek(0, os.SEEK_END), 2**14), 100)
        yield from filter(None, (parsed(line) for _, line in last))


def scores(file: Path) -> list[Line]:
    with file.open("rb") as lines:
        return [found for line in lines if _SCORES in line and (found := parsed(line))]


def sample(file: Path) -> tuple[list[Line], int]:
    """Return evenly spread lines, with the last and the rarer kinds, and how far it has read.

    A file of up to MOST_LINES lines of each kind is returned whole.
    """
    kinds: dict[bytes, list[tuple[int, bytes]]] = {_SCORES: [], _START: [], _HEALTH: [], b"": []}
    counts, strides = dict.fromkeys(kinds, 0), dict.fromkeys(kinds, 1)
    end, last = 0, {}
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        for line in (line for line in lines if line.endswith(b"\n")):
            kind = next(mark for mark in kinds if mark in line)
            if counts[kind] % strides[kind] == 0:
                kinds[kind].append((end, line))
                if len(kinds[kind]) > MOST_LINES:
                    kinds[kind], strides[kind] = kinds[kind][::2], 2 * strides[kind]
            counts[kind] += 1
            last[kind] = end, line
            end += len(line)
    kept = sorted({*last.values(), *(each for own in kinds.values() for each in own)})
    return [found for _, line in kept if (found := parsed(line))], end


def piece_at(file: Path, offset: int) -> tuple[list[Line], int]:
    """Return the next whole lines, and where the ones after them begin."""
    with file.open("rb") as opened:
        opened.seek(offset)
        lines = [line for line in opened.readlines(PIECE_BYTES) if line.endswith(b"\n")]
    return [found for line in lines if (found := parsed(line))], offset + sum(map(len, lines))


def parsed(line: bytes) -> Line | None:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(line), dict):
            return found
    return None


def _backwards(file: IO[bytes], end: int, piece_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, from the last to the first."""
    while end:
        start = file.seek(max(0, end - piece_bytes))
        lines = file.read(end - start).splitlines(keepends=True)
        for line in reversed(lines[1:] if start and lines[1:] else lines):
            end -= len(line)
            yield end, line
