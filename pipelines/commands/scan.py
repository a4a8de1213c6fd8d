"""`hpc scan`: decode every image of a data set, and say what is there."""

import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpc.errors import DONE
from hpc.process import progress
from pipelines.commands import arguments
from pipelines.reading import images, storage
from pipelines.reading.images import BadImage
from pipelines.reading.sources import Content, Source, open_source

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
    threads = min(storage.READERS, 4 * (os.cpu_count() or 1))
    tried = storage.in_parallel(lambda run: [*map(_try, source.fetch(run))], len(source), threads)
    for index, (size, outcome) in enumerate(progress.shown(tried, len(source), "Scanning")):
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


def _try(content: Content) -> tuple[int, tuple[int, int] | str]:
    """Return an image's size in bytes, and its width and height or what is wrong with it."""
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
