"""One table of models by sets, in which each is compared with the same reference, in pairs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hpc.errors import InputError, suggest
from hpc.state import best, intervals, metric_names, scores
from hpc.state.intervals import Difference
from hpc.state.scores import Score
from hpc.storage.runfolder import Best, RunFolder


@dataclass(frozen=True)
class Model:
    """A baseline, or a run at one step."""

    name: str
    step: int | None
    scores: Sequence[Score]
    chosen_by: Best | None = None
    """It is set for a run's best checkpoint."""

    def __str__(self) -> str:
        step = "" if self.step is None else f"step {self.step:,}" + " (best)" * bool(self.chosen_by)
        return ", ".join(filter(None, [self.name, step]))


@dataclass(frozen=True)
class Cell:
    score: Score
    metric: str
    difference: Difference | None
    is_the_reference: bool

    @property
    def texts(self) -> tuple[str, str]:
        """The score, and how it compares."""
        own = intervals.with_its_interval(self.score, self.metric)
        without = "the reference" if self.is_the_reference else "not comparable"
        return own + " *" * ("chose_checkpoint" in self.score), str(self.difference or without)

    def as_json(self) -> dict[str, Any]:
        score, gain = self.score, self.difference
        found = {key: score[key] for key in ("set", "step")} | {"metric": self.metric}
        found |= {f"value{end}": score.get(self.metric + end) for end in ("", "_low", "_high")}
        found["chose_checkpoint"] = "chose_checkpoint" in score
        if gain:
            found |= zip(("difference", "difference_low", "difference_high"), gain[1:], strict=True)
        return found | {"verdict": gain and gain.verdict}


@dataclass(frozen=True)
class Table:
    reference: Model
    columns: dict[str, str]
    """Each set's metric."""

    rows: list[tuple[Model, list[Cell | None]]]

    @property
    def heading(self) -> list[str]:
        return [f"{name}/{metric}".lstrip("/") for name, metric in self.columns.items()]

    @property
    def legend(self) -> list[str]:
        said = [f"Brackets hold 95% intervals. Differences are from {self.reference}, in pairs."]
        cells = [cell for _, own in self.rows for cell in own if cell]
        if not all(cell.difference or cell.is_the_reference for cell in cells):
            said.append("A score is not comparable if it has other images, groups or another bank.")
        if any("chose_checkpoint" in cell.score for cell in cells):
            said.append(f"* This set {best.FLATTERS}")
        if any(cell.score.get("pretrained_images") for cell in cells):
            said.append("Some scored images were also trained on, without their labels.")
        return said

    def lines(self) -> Iterator[str]:
        table = [["MODEL", *self.heading]]
        for model, cells in self.rows:
            above, below = zip(*(cell.texts if cell else ("", "") for cell in cells), strict=True)
            table += [[str(model), *above], ["", *below]]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        yield from self.legend

    def as_json(self, name: str) -> list[dict[str, Any]]:
        """Return the cells of one run."""
        own = (cell for model, cells in self.rows if model.name == name for cell in cells if cell)
        return [cell.as_json() | {"against": str(self.reference)} for cell in own]


def of_run(folder: RunFolder, metric: str | None = None) -> Table | None:
    """Compare a run's best and last steps with its step 0."""
    kept = scores.of_run(folder)
    models = _steps_of("", folder, kept, from_the_start=True) if kept else []
    return _table(models, models[0], metric) if models else None


def of_runs(
    runs: Mapping[str, RunFolder], baselines: Mapping[str, Sequence[Score]],
    against: str | None = None, metric: str | None = None,
) -> Table | None:  # fmt: skip
    """The reference is the one that is named, or else a baseline, or else step 0 of a run that
    started from trained weights, or else the first run."""
    models = [Model(name, None, own) for name, own in baselines.items()]
    starts = []
    for name, folder in runs.items():
        if kept := scores.of_run(folder):
            models += _steps_of(name, folder, kept, from_the_start=False)
            starts += [name] * ("start" in kept[0].get("measured_on", {}))
    if against is None and starts and not baselines:
        kept = scores.of_run(runs[first := min(starts)])
        start = _steps_of(first, runs[first], kept, from_the_start=True)[0]
        return _table([start, *(each for each in models if each != start)], start, metric)
    names = [model.name for model in models]
    if against is not None and against not in names:
        raise InputError(f"--against is {against}, which has no scores.{suggest(against, names)}")
    if not models:
        return None
    against = against or min(baselines or names, key=lambda name: (name != "released", name))
    return _table(models, models[names.index(against)], metric)


def _steps_of(
    name: str, folder: RunFolder, kept: Sequence[Score], *, from_the_start: bool
) -> list[Model]:
    chosen, steps = folder.best(), sorted({each["step"] for each in kept})
    best_at = {chosen.step: chosen} if chosen else {}
    shown = sorted({steps[-1], *steps[:from_the_start], *best_at} & {*steps})
    return [Model(name, at, [x for x in kept if x["step"] == at], best_at.get(at)) for at in shown]


def _table(models: Sequence[Model], reference: Model, wanted: str | None) -> Table | None:
    """There is none unless two models have intervals, which scores of earlier releases lack."""
    if sum(any("resamples" in score for score in each.scores) for each in models) < 2:
        return None
    every = [score for each in (reference, *models) for score in each.scores]
    if wanted and not any(f"{wanted}_low" in score for score in every):
        known = {key for score in every for key in score if f"{key}_low" in score}
        raise InputError(f"--metric is {wanted}, but the scores are {', '.join(sorted(known))}.")
    choosing = {each.chosen_by.set: each.chosen_by.metric for each in models if each.chosen_by}
    columns: dict[str, str] = {}
    for score in every:
        choices = (wanted, choosing.get(score["set"]), metric_names.main_key(score))
        if metric := next((each for each in choices if each and each in score), None):
            columns.setdefault(score["set"], metric)
    rows = [(each, [_cell(each, reference, *x) for x in columns.items()]) for each in models]
    return Table(reference, columns, rows)


def _cell(model: Model, reference: Model, name: str, metric: str) -> Cell | None:
    """A step may have been scored in several ways. Its first score that has a pair is taken."""
    own, theirs = (
        [x for x in each.scores if x["set"] == name and metric in x] for each in (model, reference)
    )
    if model is not reference:
        for score, other in ((score, other) for score in own for other in theirs):
            if found := intervals.difference(score, other, metric):
                return Cell(score, metric, found, is_the_reference=False)
    return Cell(own[0], metric, None, model is reference) if own else None
