"""Scoring a model on each of its sets. Every validation image counts exactly once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpc.errors import Problem
from hpc.state import intervals, metric_names
from hpc.state.scores import Score, crop_in_words, in_set, left_out_in_words
from hpc.storage.runfolder import FORMAT_VERSION
from pipelines.decoding import masks
from train.distributed.world import World
from train.evaluation import bootstrap, features, judging, metrics
from train.evaluation.features import Features, Walk
from train.evaluation.held_out import Selection
from train.evaluation.judging import Judged
from train.evaluation.segmentation import Segmenter
from train.network import Network
from train.settings.recipe import TrainingRecipe


@dataclass
class Scores:
    """The result of one evaluation, with each set's keys after its name. Only rank 0 has any."""

    summary: dict[str, Any] = field(default_factory=dict)
    """The numbers, which go in metrics.jsonl too."""

    about: dict[str, Any] = field(default_factory=dict)
    predictions: dict[str, NDArray[Any]] = field(default_factory=dict)
    bad: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each split, what is wrong with each bad image."""

    def record(self, step: int) -> dict[str, Any]:
        """Return what goes in eval.json."""
        return {"format_version": FORMAT_VERSION, "step": step} | self.summary | self.about

    def note(self, key: str, text: str) -> None:
        """Add to what each set's scores say that they were measured on."""
        for where in (own for name, own in self.about.items() if name.endswith("measured_on")):
            where[key] = where.get(key, "") + text


def score(
    network: Network, recipe: TrainingRecipe, world: World, selections: Sequence[Selection],
    between_batches: Callable[[], None] = lambda: None,
) -> Scores:  # fmt: skip
    scores = Scores()
    for chosen in selections:
        _score_one(network, chosen.set.as_shown(recipe), world, chosen, between_batches, scores)
        world.wait()  # Wait for rank 0 here, on the CPU, and not in the next collective.
    return scores


def note_the_start(scores: Scores, recipe: TrainingRecipe) -> None:
    """Say in the scores of step 0 whether its weights have been trained before."""
    if first := recipe.model.first_weights:
        scores.note(
            "start", "the released model" if isinstance(first, str) else "the first weights"
        )


def _score_one(
    network: Network, recipe: TrainingRecipe, world: World, chosen: Selection,
    between_batches: Callable[[], None], scores: Scores,
) -> None:  # fmt: skip
    scored, judged = chosen.set, None
    splits = ((scored.train, chosen.bank), (scored.val, chosen.queries))
    found: list[Features] | list[Walk]
    if scored.masks:
        found = [Walk(network, recipe, source, world, between_batches) for source, _ in splits]
        judged = Segmenter(chosen, *found).judge()
    else:
        found = [features.compute(network, recipe, *x, world, between_batches) for x in splits]
    if world.rank != 0:
        return
    bank, queries = found
    for path, own, (_, asked) in zip(scored.paths, (bank, queries), splits, strict=True):
        if len(asked) and not len(own.indices):
            name, reason = next(iter(own.bad.items()))
            raise Problem(f"no image of {path} can be scored. {name} is bad: {reason}.")
    if isinstance(bank, Features) and isinstance(queries, Features):
        judged = judging.judge(network, scored, bank, queries)
    assert judged
    indices = np.asarray(queries.indices, np.int64)
    summary, resamples = _with_intervals(judged, chosen, indices, recipe)
    summary |= {"images": len(indices), "bad_images": len(queries.bad) + len(chosen.bad)}
    summary |= chosen.counts | {"bank_images": len(bank.indices)}
    about = {"measured_on": _measured_on(network, recipe, chosen), **resamples}
    names = np.array([scored.val.name(at) for at in indices.tolist()])
    scores.summary |= in_set(scored.name, summary)
    scores.about |= in_set(scored.name, about | {"details": judged.details})
    scores.predictions |= in_set(scored.name, judged.predictions | {"names": names})
    scores.bad |= in_set(scored.name, {"train": bank.bad, "val": queries.bad | chosen.bad})


def _with_intervals(
    judged: Judged, chosen: Selection, indices: NDArray[np.int64], recipe: TrainingRecipe
) -> tuple[dict[str, Any], dict[str, Any]]:
    groups, hashes = chosen.set.groups, chosen.hashes[chosen.queries.searchsorted(indices)]
    units, identity = bootstrap.units_of(hashes, None if groups is None else groups[indices])
    best = (recipe.eval.best or "").rpartition("/")[2]
    summary, kept = bootstrap.estimate(metrics.together(*judged.metrics), units, best)
    summary |= judged.tuned | ({} if groups is None else {"groups": int(units.max()) + 1})
    return summary, kept and {"resamples": {"of": f"{chosen.fingerprint}-{identity}", **kept}}


def _measured_on(network: Network, recipe: TrainingRecipe, chosen: Selection) -> dict[str, str]:
    scored, views = chosen.set, recipe.views.scored
    view = "whole rows" if views.kind == "none" else crop_in_words(views.size, views.eval_crop)
    if views.kind == "foveated":
        windows = ", ".join(map(str, views.windows))
        view = f"{views.eval_fixations} fixations of {views.size} px, with windows of {windows}"
    train, val = scored.paths
    where = {"train": train, "val": val, "fingerprint": chosen.fingerprint, "view": view}
    if scored.masks and (ignored := scored.masks["val"].ignored):
        where["ignored"] = ", ".join(map(masks.name_of, ignored))
    if scored.is_medical:
        where["kind"] = "medical"
    return where | ({"network": network.model.network} if network.model.teachers else {})


def in_words(score: Score, earlier: Iterable[Score] = ()) -> Iterator[str]:
    """Yield lines for the log. Scores are compared with those of step 0 among `earlier`."""
    values = ", ".join(map(" ".join, metric_names.headline_scores(score).items()))
    where = f" on {score['set']}" if score["set"] else ""
    yield f"Scores at step {score['step']}{where}: {values}{left_out_in_words(score)}"
    starts = [each for each in earlier if each["step"] == 0 < score["step"]]
    for key in (key for key in metric_names.headline_keys(score) if f"{key}_low" in score):
        gain = next(filter(None, (intervals.difference(score, each, key) for each in starts)), None)
        own = f"  {metric_names.TITLES[key]} {intervals.with_its_interval(score, key)}"
        yield own + (f", against step 0: {gain}" if gain else "")


def table(score: Score) -> str:
    """Return every metric of a set, with its 95% interval."""
    numbers = (key for key, value in score.items() if isinstance(value, float))
    keys = [key for key in numbers if not key.endswith(("_low", "_high", "_lr"))]
    return "\n".join(f"{key:28}{intervals.with_its_interval(score, key)}" for key in keys)
