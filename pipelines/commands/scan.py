"""`hpc scan`: decode every image of a data set, and say what is there."""

import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from hpc import progress
from hpc.errors import DONE
from pipelines import images, storage
from pipelines.commands import arguments
from pipelines.images import BadImage
from pipelines.sources import Content, Source, open_source

IMAGES_A_TASK, TASKS_AT_ONCE = 16, 256
CLASSES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser, "PATH")
    parser.add_argument("--json", action="store_true", help="print it all as JSON")


def main(args: argparse.Namespace) -> int:
    found = scan(open_source(args.source, args.split))
    print(json.dumps(found, indent=2) if args.json else "\n".join(_in_words(found)))
    return DONE


def scan(source: Source) -> dict[str, Any]:
    sizes: Counter[tuple[int, int]] = Counter()
    bad, size_on_disk = [], 0
    for index, (size, outcome) in enumerate(
        progress.shown(_tried(source), len(source), "Scanning")
    ):
        size_on_disk += size
        if isinstance(outcome, str):
            bad.append({"file": source.name(index), "reason": outcome})
        else:
            sizes[outcome] += 1
    unlabelled, *counts = np.bincount(source.labels + 1, minlength=len(source.classes) + 1).tolist()
    return {
        "images": len(source),
        "bytes": size_on_disk,
        "classes": dict(zip(source.classes, counts, strict=True)),
        "unlabelled": unlabelled,
        "sizes": _spread(sizes),
        "bad": bad,
    }


def _tried(source: Source) -> Iterator[tuple[int, tuple[int, int] | str]]:
    """Yield each image's bytes, with its width and height or what is wrong with it."""
    every, at_once = range(len(source)), IMAGES_A_TASK * TASKS_AT_ONCE
    with ThreadPoolExecutor(min(storage.READERS, 4 * (os.cpu_count() or 1))) as pool:
        for start in every[::at_once]:
            tasks = [every[at : at + IMAGES_A_TASK] for at in every[start:][:at_once:IMAGES_A_TASK]]
            for outcomes in pool.map(partial(_try_some, source), tasks):
                yield from outcomes


def _try_some(source: Source, indices: range) -> list[tuple[int, tuple[int, int] | str]]:
    return [_try(content) for content in source.fetch(indices)]


def _try(content: Content) -> tuple[int, tuple[int, int] | str]:
    if isinstance(content, BadImage):
        return 0, str(content)
    if isinstance(content, np.ndarray):
        return content.nbytes, (content.shape[1], content.shape[0])
    try:
        return len(content), images.decode(content).size
    except BadImage as bad:
        return len(content), str(bad)


def _spread(sizes: Counter[tuple[int, int]]) -> dict[str, tuple[int, int]]:
    by_area = sorted(sizes, key=lambda size: size[0] * size[1])
    if not by_area:
        return {}
    below = np.cumsum([sizes[size] for size in by_area])
    median = by_area[int(np.searchsorted(below, below[-1] / 2))]
    return {"smallest": by_area[0], "median": median, "largest": by_area[-1]}


def _in_words(found: dict[str, Any]) -> Iterator[str]:
    classes = [f"{name} {count:,}" for name, count in found["classes"].items()]
    more = f", and {len(classes) - CLASSES_SHOWN:,} more" * (len(classes) > CLASSES_SHOWN)
    yield f"images      {found['images']:,} ({found['bytes'] / 1e6:,.1f} MB)"
    named = ": " * bool(classes) + ", ".join(classes[:CLASSES_SHOWN]) + more
    yield f"classes     {len(classes):,}{named}"
    yield f"unlabelled  {found['unlabelled']:,}"
    yield "sizes       " + ", ".join(f"{name} {w}x{h}" for name, (w, h) in found["sizes"].items())
    yield f"bad         {len(found['bad']):,} ({len(found['bad']) / found['images']:.2%})"
    yield from (f"  {each['file']}: {each['reason']}" for each in found["bad"])
