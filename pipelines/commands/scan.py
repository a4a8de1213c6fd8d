"""`hpc scan`: decode every image of a data set, and say what is there."""

import argparse
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import DONE
from hpc.process import progress
from pipelines.commands import arguments
from pipelines.config import DataConfig, ViewsConfig
from pipelines.decoding import conversion, decoders
from pipelines.decoding.conversion import Content
from pipelines.decoding.decoded import Values
from pipelines.decoding.images import BadImage
from pipelines.formats import Split
from pipelines.formats.listing import Remarks
from pipelines.pixels import PHOTOS, Pixels
from pipelines.reading import measuring
from pipelines.reading.holding_out import open_split
from pipelines.stores import storage
from pipelines.stores.interface import Source

CLASSES_SHOWN = 20
CHANNELS_SHOWN = 24


class _Good(NamedTuple):
    size: tuple[int, int]
    remark: str | None
    extremes: Values
    """Each channel's lowest value, its highest, and its share of values that are no data."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser, "PATH")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", help="keys such as data.labels"
    )
    parser.add_argument("--json", action="store_true", help="print it all as JSON")


def main(args: argparse.Namespace) -> int:
    settings = arguments.settings_for(args.source, args.overrides)
    choices = settings.choices_for(args.split)
    source = open_split(args.source, args.split, settings.data, choices, settings.run)
    read_as: Split = "train" if settings.data.val_fraction else args.split
    found = {"layout": source.layout.as_keys(read_as) if source.layout else []}
    found |= scan(source, settings.data, settings.views)
    print(json.dumps(found, indent=2) if args.json else "\n".join(_in_words(found)))
    return DONE


def scan(
    source: Source, data: DataConfig | None = None, views: ViewsConfig | None = None
) -> dict[str, Any]:
    try:
        pixels = measuring.measure(source, data or DataConfig(), views or ViewsConfig())
    except measuring.NothingToMeasure:
        pixels = PHOTOS
    sizes: Counter[tuple[int, int]] = Counter()
    remarks: dict[str, list[int]] = {}
    lowest, highest, gaps = np.full((3, pixels.count), [[np.nan], [np.nan], [0]])
    bad, size_on_disk = [], 0
    threads = min(storage.READERS, 4 * (os.cpu_count() or 1))
    tried = storage.in_parallel(
        lambda run: [_try(content, pixels) for content in source.fetch(run)], len(source), threads
    )
    for index, (size, outcome) in enumerate(progress.shown(tried, len(source), "Scanning")):
        size_on_disk += size
        if isinstance(outcome, str):
            bad.append({"file": source.name(index), "reason": outcome})
            continue
        sizes[outcome.size] += 1
        low, high, missing = outcome.extremes
        lowest, highest, gaps = np.fmin(lowest, low), np.fmax(highest, high), gaps + missing
        if outcome.remark:
            remarks.setdefault(outcome.remark, [index, 0])[1] += 1

    unlabelled, *counts = np.bincount(source.labels + 1, minlength=len(source.classes) + 1).tolist()
    notes = [f"{n:,} images, such as {source.name(at)}, {it}." for it, (at, n) in remarks.items()]
    return {
        "images": len(source),
        "bytes": size_on_disk,
        "classes": dict(zip(source.classes, counts, strict=True)),
        "unlabelled": unlabelled,
        "sizes": _spread(sizes),
        "kind": str(pixels),
        "channels": _channels(pixels, lowest, highest, gaps / sizes.total()) if sizes else [],
        "bad": bad,
        "left_out": source.remarks.left_out,
        "notes": [*source.remarks.notes, *notes, *measuring.doubts_about(pixels)],
    }


def _try(content: Content, pixels: Pixels) -> tuple[int, _Good | str]:
    """Return an image's size in bytes, and what it is like or what is wrong with it."""
    if isinstance(content, BadImage):
        return 0, str(content)
    size = len(content) if isinstance(content, bytes) else content.nbytes
    try:
        values, remark = conversion.converted(decoders.decode(content, pixels), pixels)
        if conversion.bounded(values, pixels) is not values:
            remark = remark or "have a few values far beyond the range, which are clipped"
    except BadImage as bad:
        return size, str(bad)
    planes = np.moveaxis(values, conversion.channel_axis(pixels), 0)
    *_, height, width = 1, 1, *planes.shape[1:]
    flat = np.ascontiguousarray(planes).reshape(len(planes), -1)
    missing = np.isnan(flat).mean(1) if flat.dtype.kind == "f" else np.zeros(len(flat))
    extremes = np.stack([np.fmin.reduce(flat, 1), np.fmax.reduce(flat, 1), missing])
    return size, _Good((width, height), measuring.remark_on(values, remark, pixels), extremes)


def _channels(
    pixels: Pixels, lowest: Values, highest: Values, gaps: Values
) -> list[dict[str, Any]]:
    return [
        {
            "band": band,
            "lowest": None if np.isnan(lowest[at]) else float(lowest[at]),
            "highest": None if np.isnan(highest[at]) else float(highest[at]),
            "range": pixels.range[at] if pixels.range else (0, 255) if pixels.are_photos else None,
            "no_data": float(gaps[at]),
        }
        for at, band in enumerate(pixels.channels or range(pixels.bands))
    ]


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
    if found["layout"]:
        yield f"read as     {shlex.join(found['layout'])}"
    yield f"images      {found['images']:,} ({found['bytes'] / 1e6:,.1f} MB)"
    named = ": " * bool(classes) + ", ".join(classes[:CLASSES_SHOWN]) + more
    yield f"classes     {len(classes):,}{named}"
    yield f"unlabelled  {found['unlabelled']:,}"
    yield "sizes       " + ", ".join(f"{name} {w}x{h}" for name, (w, h) in found["sizes"].items())
    yield f"values      {found['kind']}"
    yield from map(_channel_in_words, found["channels"][:CHANNELS_SHOWN])
    if (rest := len(found["channels"]) - CHANNELS_SHOWN) > 0:
        yield f"  and {rest:,} more, which --json shows"
    yield f"bad         {len(found['bad']):,} ({len(found['bad']) / found['images']:.2%})"
    yield from (f"  {each['file']}: {each['reason']}" for each in found["bad"])
    yield from Remarks(found["left_out"], found["notes"]).sentences()


def _channel_in_words(channel: dict[str, Any]) -> str:
    if channel["lowest"] is None:
        return f"  band {channel['band']:<4} no data at all"
    text = f"  band {channel['band']:<4} {channel['lowest']:g} to {channel['highest']:g}"
    if channel["range"] and tuple(channel["range"]) != (0, 255):
        text += ", black at {:g} and white at {:g}".format(*channel["range"])
    return f"{text}, {channel['no_data']:.2%} no data" if channel["no_data"] else text
