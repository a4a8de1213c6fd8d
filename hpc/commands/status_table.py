"""`hpc status FOLDER`: a table of runs that fits the terminal."""

import argparse
import shutil
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, get_args

from hpc.errors import InputError, suggest
from hpc.state import metric_names, overview
from hpc.state.overview import Row
from hpc.storage.runfolder import State, Status

SORTS = ("started", "name", "state", "loss", "score", "gpu-hours", "size")
SHORT_TITLES = {"average precision": "AP", "mean absolute error": "MAE"}
MOST_SETTINGS = 8
_TELLING = ("model.backbone", "train.objective", "run.seed")
"""Runs of different recipes differ in dozens of settings. Their rows show only these."""

_SCALE_OF_A_LOSS = ("train.objective", "train.temperature", "train.batch_size")
"""Losses are ranked only among runs that have these alike."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sort", default="started", metavar="BY", help=f"{', '.join(SORTS)}, or a recipe key")
    add("--state", action="append", choices=get_args(State), help="only the runs in this state")
    add("--since", type=_moment, metavar="WHEN", help="only runs started since 2026-01-31 or 7d")
    add("--until", type=_moment, metavar="WHEN", help="only runs started before that")


def selected(rows: Sequence[Row], args: argparse.Namespace) -> list[Row]:
    def is_wanted(row: Row) -> bool:
        if row.status is None:
            return not (args.state or args.since or args.until)
        in_time = (args.since or 0) <= _started(row) < (args.until or float("inf"))
        return in_time and row.status.state in (args.state or [row.status.state])

    keys = {key for row in rows for key in row.settings}
    if args.sort not in (*SORTS, *keys):
        raise InputError(
            f"--sort is {args.sort}, but must be one of {', '.join(SORTS)}, or a key in which the "
            f"runs differ.{suggest(args.sort, [*SORTS, *keys])}"
        )
    return sorted(filter(is_wanted, rows), key=lambda row: _place(row, args.sort))


def lines(rows: Sequence[Row], width: int | None = None) -> Iterator[str]:
    """Where a row is too wide, its name and settings get a line of their own."""
    width = width or shutil.get_terminal_size((10_000, 0)).columns
    has_letters = len({row.basis for row in rows if row.score}) > 1
    cells = [_figures(row, has_letters=has_letters) for row in rows]
    titles = sorted(dict.fromkeys(title for own in cells for title in own), key=_column_order)
    table = [titles, *([own.get(title, "") for title in titles] for own in cells)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    names = ["RUN", *map(_name, rows)]
    name_width = max(map(len, names))
    is_narrow = name_width + sum(widths) + 2 * len(widths) > width
    for row, name, own in zip([None, *rows], names, table, strict=True):
        figures = "  ".join(map(str.ljust, own, widths)).rstrip()
        if is_narrow:
            yield from textwrap.wrap(name, width, break_on_hyphens=False) if row else ()
            yield from textwrap.wrap(figures, width, initial_indent="  ", subsequent_indent="    ")
        else:
            yield f"{name:{name_width}}  {figures}"
        if row and row.status and row.status.reason:
            yield ("  " + row.status.reason.partition("\n")[0])[:width]
    for sentence in (_totals(rows), *overview.legend(rows)):
        yield from textwrap.wrap(sentence, width, break_on_hyphens=False)


def progress(status: Status) -> str:
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)


def _name(row: Row) -> str:
    """A sweep's folders are named for their settings, which then need no repeating."""
    said = {key: f"{key}={overview.as_text(value)}" for key, value in row.settings.items()}
    keys = [key for key in said if said[key] not in row.name]
    if len(keys) <= MOST_SETTINGS:
        return " ".join([row.name, *(said[key] for key in keys)])
    shown = [key for key in keys if key in _TELLING] or keys[:MOST_SETTINGS]
    return " ".join([row.name, *(said[key] for key in shown), f"and {len(keys) - len(shown)} more"])


def _figures(row: Row, *, has_letters: bool) -> dict[str, str]:
    status, own = row.status, {"STATE": "baseline"}
    if status:
        own = {"STATE": status.state, "STEP": progress(status), "SIZE": overview.in_units(row.size)}
        own["LOSS"] = "" if row.loss is None else f"{row.loss:.4g}"
        own["GPU-H"] = "" if row.gpu_hours is None else f"{row.gpu_hours:.2f}"
        own["STARTED"] = time.strftime("%m-%d %H:%M", time.localtime(_started(row))) * bool(
            status.attempt
        )
    if row.score:
        found = metric_names.headline_scores(row.score).items()
        own |= {SHORT_TITLES.get(title, title).upper(): value for title, value in found}
        is_behind = status and row.score["step"] != status.step
        notes = [f"({row.basis})"] * has_letters + [f"step {row.score['step']}"] * bool(is_behind)
        own |= {"SCORED": " ".join(notes)} if notes else {}
    return own


def _column_order(title: str) -> int:
    """The scores, which have many titles, go in the middle."""
    order = ("STATE", "STEP", "LOSS", "", "SCORED", "STARTED", "GPU-H", "SIZE")
    return order.index(title if title in order else "")


def _totals(rows: Sequence[Row]) -> str:
    states = Counter(row.status.state for row in rows if row.status)
    hours, size = sum(row.gpu_hours or 0 for row in rows), sum(row.size for row in rows)
    each = ", ".join(f"{count:,} {state}" for state, count in states.items())
    return f"{states.total():,} runs ({each}): {hours:,.2f} GPU hours, {overview.in_units(size)}."


def _started(row: Row) -> float:
    """For a run that has no record of its start, take the time of its last change."""
    if not (row.status and row.folder):
        return float("inf")
    return row.status.started_at or row.folder.status_file.stat().st_mtime


def _place(row: Row, by: str) -> tuple[Any, ...]:
    """The best score, the lowest loss and the largest cost come first."""
    if by == "score":
        return row.merit is None, row.basis, -(row.merit or 0)
    if by == "loss":
        return row.loss is None, [str(row.settings.get(key)) for key in _SCALE_OF_A_LOSS], row.loss
    if by == "started":
        return (_started(row),)
    values: dict[str, Any] = {"name": row.name, "state": row.status and row.status.state}
    values |= {"gpu-hours": -(row.gpu_hours or 0), "size": -row.size}
    value = values.get(by, row.settings.get(by))
    is_number = isinstance(value, int | float)
    return value is None, not is_number, value if is_number else overview.as_text(value)


def _moment(text: str) -> float:
    units = {"h": "hours", "d": "days", "w": "weeks"}
    try:
        if text[-1:] in units:
            return (datetime.now() - timedelta(**{units[text[-1]]: float(text[:-1])})).timestamp()
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text} is not like 2026-01-31, 12h, 7d or 2w") from None
