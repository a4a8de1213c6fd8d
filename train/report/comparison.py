"""One page that compares the runs of a folder."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpc.settings import private
from hpc.state import comparing, metric_names, overview, scores
from hpc.state.metric_names import TITLES
from hpc.state.overview import Row, as_text
from hpc.storage import history
from hpc.storage.runfolder import RunFolder
from train.data.privacy import Privacy, is_of_patients
from train.report import charts, page

Group = tuple[str, str, int]
"""The settings, the basis and the step of scores that may be pooled."""

Table = tuple[list[str], list[tuple[str, list[object]]]]
"""The heading, and each row's colour and cells."""

SEED = "run.seed"
MOST_SETTINGS = 12
CURVES = {
    "loss": "loss", "online_top1": "online probe", "knn_top1": "kNN", "linear_top1": "linear probe",
    "top1": "validation accuracy", "miou": "mIoU", "effective_rank": "effective rank",
    "lr": "learning rate",
}  # fmt: skip


def write(out: Path, top: Path, folders: Sequence[RunFolder]) -> None:
    rows = _to_share(overview.rows(top, folders, overview.statuses(folders)))
    rows.sort(key=lambda row: (row.merit is None, row.basis, -(row.merit or 0)))
    groups: dict[Group, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.folder):
        groups[_without_seed(row), row.basis, row.score["step"] if row.score else 0].append(row)
    # Runs that differ only in their seed share a colour.
    names = dict.fromkeys(name for name, *_ in groups)
    colors = dict(zip(names, charts.colors(len(names)), strict=True))

    has_letters = len({row.basis for row in rows if row.score}) > 1
    page.write(
        out,
        "sweep.html",
        title=top.absolute().name,
        rows=rows,
        compared=comparing.of_runs(
            {row.name: row.folder for row in rows if row.folder}, scores.baselines(top)
        ),
        on_disk=overview.in_units(sum(row.size for row in rows)),
        legend=overview.legend(rows),
        has_letters=has_letters,
        runs=_runs(rows, colors, has_letters),
        over_seeds=any(own[1:] for own in groups.values()) and _over_seeds(groups, colors),
        against_settings=list(_against_settings(rows, colors)),
        curves=_curves(rows, colors),
    )


def _to_share(rows: Sequence[Row]) -> list[Row]:
    """Of a key that may hold a secret or name a patient, show only which runs share a value."""
    is_needed = (
        Privacy.of(row.folder.path).is_needed if row.folder else is_of_patients(row.score or {})
        for row in rows
    )
    privacy = Privacy(any(is_needed))
    values: dict[str, list[Any]] = defaultdict(list)

    def shown(key: str, value: Any) -> Any:
        if not (key.startswith(private.UNSHARED) or privacy.hides(key)):
            return privacy.settings({key: value})[key]
        values[key] += [value] * (value not in values[key])
        return f"#{values[key].index(value) + 1}"

    return [
        replace(
            row,
            name=privacy.name(row.name),
            settings={key: shown(key, value) for key, value in row.settings.items()},
            score=row.score and privacy.score(row.score),
        )
        for row in rows
    ]


def _without_seed(row: Row) -> str:
    return " ".join(f"{key}={as_text(x)}" for key, x in row.settings.items() if key != SEED)


def _runs(rows: Sequence[Row], colors: dict[str, str], has_letters: bool) -> Table:
    keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    found = [metric_names.headline_scores(row.score or {}) for row in rows]
    titles = list(dict.fromkeys(title for own in found for title in own))

    def cells(row: Row, own: dict[str, str]) -> Iterator[object]:
        yield from (as_text(row.settings[key]) if key in row.settings else "" for key in keys)
        yield from (own.get(title, "") for title in titles)
        yield f"{row.score['step']:,}" + f" ({row.basis})" * has_letters if row.score else ""
        yield "" if row.loss is None else f"{row.loss:.4g}"
        yield row.status.state if row.status else "baseline"
        yield "" if row.gpu_hours is None else f"{row.gpu_hours:.2f}"
        yield row.name

    heading = [*keys, *titles, "scored at step", "loss", "state", "GPU hours", "run"]
    return heading, [
        (colors[_without_seed(row)] if row.folder else "", list(cells(row, own)))
        for row, own in zip(rows, found, strict=True)
    ]


def _over_seeds(groups: dict[Group, list[Row]], colors: dict[str, str]) -> Table:
    scored = {key: own for key, own in groups.items() if key[1]}
    keys = [
        x for x in metric_names.MAIN if any(x in (own[0].score or {}) for own in scored.values())
    ]
    keys.sort(key=list(TITLES).index)

    def spread(own: list[Row], key: str) -> str:
        values = [row.score[key] for row in own if row.score and key in row.score]
        scale, form = (100, ".1f") if metric_names.is_a_share(key) else (1, ".4g")
        mean = f"{scale * statistics.mean(values):{form}}" if values else ""
        return mean + (f" ± {scale * statistics.stdev(values):{form}}" if values[1:] else "")

    def place(key: Group) -> tuple[str, float]:
        return key[1], -statistics.mean(row.merit or 0 for row in scored[key])

    has_letters = len({basis for _, basis, _ in scored}) > 1
    body = []
    for name, basis, step in sorted(scored, key=place):
        own = scored[name, basis, step]
        when = f"{step:,}" + f" ({basis})" * has_letters
        body.append((colors[name], [name, len(own), *(spread(own, key) for key in keys), when]))
    titles = (TITLES[key] + " %" * metric_names.is_a_share(key) for key in keys)
    return ["settings", "runs", *titles, "scored at step"], body


def _against_settings(rows: Sequence[Row], colors: dict[str, str]) -> Iterator[str]:
    # A run that is still going has a score from before its end, which says nothing of a setting.
    ended = (row for row in rows if not row.status or row.status.state == "completed")
    alike = [row for row in ended if row.basis == "a"]
    if not (alike and alike[0].score and (key := metric_names.main_key(alike[0].score))):
        return
    baselines = {row.name: row.score[key] for row in alike if row.score and not row.folder}
    settings = list(dict.fromkeys(setting for row in alike for setting in row.settings))
    for setting in settings[:MOST_SETTINGS]:
        points = [
            (row.settings[setting], row.score[key], colors[_without_seed(row)])
            for row in alike
            if row.score and setting in row.settings
        ]
        yield charts.against(setting, TITLES[key], points, baselines)


def _curves(rows: Sequence[Row], colors: dict[str, str]) -> Iterator[str]:
    series: dict[str, list[Any]] = defaultdict(list)
    for row in (row for row in reversed(rows) if row.folder):  # The best is drawn last, on top.
        assert row.folder
        lines, _ = history.sample(row.folder.metrics)
        if row.score and (name := row.score["set"]):  # Its scores are those of a named set.
            lines = [x if "loss" in x else scores.by_set(x).get(name, {}) for x in lines]
        for key, title in CURVES.items():
            if own := [line for line in lines if "step" in line and key in line]:
                if "bank_images" in own[0]:  # Scores that can't be compared get their own chart.
                    title += f": {own[0]['images']:,} images, bank of {own[0]['bank_images']:,}"
                    title += f" ({row.basis})" * (row.basis != "a")
                points = charts.thinned([(line["step"], line[key]) for line in own], 150)
                series[title].append((points, colors[_without_seed(row)]))
    return itertools.starmap(charts.overlaid, series.items())
