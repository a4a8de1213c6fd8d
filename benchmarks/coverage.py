"""How often the 95% intervals hold the truth, on simulated sets: python -m benchmarks.coverage

A simulated model gives each image a score that is higher for its true class. Images of one group
share a part of their luck. The truth is each metric's value on a very large set.
"""

import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measuring import heading, row
from hpc.state import intervals
from train.evaluation import bootstrap, metrics

SHOWN = ("top1", "balanced_accuracy", "f1", "auroc", "average_precision", "rmse", "miou")


class Case(NamedTuple):
    groups: int
    images_each: float
    """The mean size of a group. With 1, the images stand alone."""

    skill: float = 1.5
    knows_the_groups: bool = True


CASES = {
    "100 images": Case(100, 1),
    "1,000 images": Case(1000, 1),
    "200 images, 98% right": Case(200, 1, skill=3.3),
    "8 groups of about 30": Case(8, 30),
    "40 groups of about 30": Case(40, 30),
    "the same, with the groups ignored": Case(40, 30, knows_the_groups=False),
}


def two_models(case: Case, random: np.random.Generator) -> tuple[Any, list[metrics.Metrics]]:
    """Return each image's group, and the metrics of two models that are equally good."""
    sizes = 1 + random.poisson(case.images_each - 1, case.groups)
    groups = np.arange(case.groups).repeat(sizes)
    truth = random.choice(3, len(groups), p=[0.6, 0.3, 0.1])
    is_true = np.eye(3, dtype=bool)[truth]

    def luck() -> Any:
        shared = random.normal(size=(case.groups, 3))[groups]
        return 0.4 * shared + 0.58 * random.normal(size=is_true.shape)

    def model(noise: Any) -> metrics.Metrics:
        odds = np.exp(case.skill * is_true + noise)
        shares = odds / odds.sum(1, keepdims=True)
        pixels = np.round(1000 * (0.1 + is_true))
        right = np.round(pixels * shares)
        said = right + np.roll(pixels - right, 1, axis=1)
        return metrics.together(
            metrics.classification(metrics.Answers.of(shares, truth), truth, 3)[0],
            metrics.ranking(zip(shares.T, is_true.T, strict=True), *SHOWN[3:5])[0],
            metrics.regression(truth[:, None] + noise[:, :1], truth[:, None] * 1.0)[0],
            metrics.segmentation(right, pixels, said)[0],
        )

    of_both = luck()
    return groups, [model(of_both + luck()) for _ in range(2)]


def coverage(case: Case, trials: int) -> dict[str, float]:
    """Return the share of the trials in which each interval holds the truth. For `paired`, that is
    a difference of 0 in top-1."""
    random, hits = np.random.default_rng(0), Counter[str]()
    groups, (model, _) = two_models(case._replace(groups=400_000, images_each=1), random)
    truth = {name: x[0] for name, x in model(np.ones((1, len(groups)))).items()}
    for _ in range(trials):
        groups, models = two_models(case, random)
        units = groups if case.knows_the_groups else np.arange(len(groups))
        estimates = (bootstrap.estimate(each, units) for each in models)
        one, other = (found | {"resamples": kept | {"of": ""}} for found, kept in estimates)
        hits.update(x for x in SHOWN if one[f"{x}_low"] <= truth[x] <= one[f"{x}_high"])
        gain = intervals.difference(one, other, "top1")
        hits["paired"] += bool(gain and gain.verdict == "no clear difference")
    return {name: hits[name] / trials for name in (*SHOWN, "paired")}


if __name__ == "__main__":
    heading("scored on", *(f"`{name}`" for name in SHOWN), "a difference in pairs")
    for title, case in CASES.items():
        found = coverage(case, int(sys.argv[1]) if sys.argv[1:] else 400)
        row(title, *(f"{100 * share:.0f}" for share in found.values()))
