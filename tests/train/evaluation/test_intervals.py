"""The metrics of a resample, the intervals that they give, and comparisons in pairs."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as theirs

from benchmarks import coverage
from hpc.state import intervals
from train.evaluation import bootstrap, metrics

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.choice(4, 200, p=[0.5, 0.3, 0.15, 0.05])
IS_TRUE = np.eye(4, dtype=bool)[TRUTH]
VOTES = RANDOM.integers(1, 6, IS_TRUE.shape) + 2 * IS_TRUE  # Many are tied, as kNN's are.
SHARES = VOTES / VOTES.sum(1, keepdims=True)
COUNTS = RANDOM.poisson(1, 200).astype(float)


def in_the_resample(measured, counts=COUNTS):
    return {name: values[0] for name, values in measured[0](counts[None]).items()}


def test_a_resamples_metrics_are_scikit_learns_with_those_weights():
    found = in_the_resample(metrics.classification(metrics.Answers.of(SHARES, TRUTH), TRUTH, 5))
    given = {"y_true": TRUTH, "y_pred": SHARES.argmax(1), "sample_weight": COUNTS}
    assert found["balanced_accuracy"] == pytest.approx(theirs.balanced_accuracy_score(**given))
    assert found["top1"] == pytest.approx(theirs.accuracy_score(**given))
    assert found["f1"] == pytest.approx(theirs.f1_score(**given, average="macro"))

    found = in_the_resample(metrics.yes_or_no(1.5 * SHARES, IS_TRUE))
    expected = theirs.recall_score(
        IS_TRUE, 1.5 * SHARES > 0.5, average="macro", sample_weight=COUNTS
    )
    assert found["recall"] == pytest.approx(expected)

    found = in_the_resample(metrics.regression(SHARES, IS_TRUE * 0.5))
    for name, function in (("r2", theirs.r2_score), ("rmse", theirs.root_mean_squared_error)):
        assert found[name] == pytest.approx(function(IS_TRUE * 0.5, SHARES, sample_weight=COUNTS))


@pytest.mark.parametrize(
    ("name", "function"),
    [("auroc", theirs.roc_auc_score), ("average_precision", theirs.average_precision_score)],
)
def test_a_ranking_has_scikit_learns_value_and_its_derivative(name, function):
    measured = metrics.ranking(zip(SHARES.T, IS_TRUE.T, strict=True), name)
    value, counts = function(IS_TRUE, SHARES), 1 + 1e-5 * (COUNTS - 1)
    assert in_the_resample(measured, np.ones(200))[name] == pytest.approx(value, abs=1e-12)
    moved = function(IS_TRUE, SHARES, sample_weight=counts) - value
    assert in_the_resample(measured, counts)[name] - value == pytest.approx(moved, rel=1e-3)


def scored(values, units=None, name="top1"):
    units = np.arange(len(values)) if units is None else units
    found, kept = bootstrap.estimate(metrics.means(**{name: values}), units)
    return found | {"resamples": kept | {"of": "these images"}}


def test_an_accuracy_has_about_its_exact_interval_even_if_it_is_perfect():
    for right, images in ((700, 1000), (50, 50)):
        found, exact = scored(np.arange(images) < right), stats.binomtest(right, images)
        ends = found["top1_low"], found["top1_high"]
        assert ends == pytest.approx(tuple(exact.proportion_ci()), abs=0.003)


def test_a_few_groups_give_students_interval_and_one_gives_none():
    of_each = 5 + np.random.default_rng(1).normal(size=6)
    found = scored(of_each.repeat(50), np.arange(6).repeat(50), "mae")
    low, high = stats.t.interval(0.95, 5, of_each.mean(), stats.sem(of_each))
    assert found["mae_high"] - found["mae_low"] == pytest.approx(high - low, rel=0.07)
    assert "mae_low" not in scored(of_each, np.zeros(6, int), "mae")


def test_pairs_find_a_gain_that_the_two_intervals_hide():
    before, after = (scored(np.arange(1000) < right) for right in (700, 715))
    assert after["top1_low"] < before["top1"]
    assert intervals.difference(after, before, "top1").verdict == "better"
    assert intervals.difference(before, after, "top1").verdict == "worse"
    on_others = scored(np.arange(1000)[::-1] < 715)
    assert intervals.difference(on_others, before, "top1").verdict == "no clear difference"
    errors = (scored(COUNTS + more, name="rmse") for more in (0, 0.01))
    assert intervals.difference(*errors, "rmse").verdict == "better"
    after["resamples"]["of"] = "other images"
    assert intervals.difference(after, before, "top1") is None


def test_the_resamples_follow_the_images_and_not_their_order_or_their_groups_names():
    hashes, order = RANDOM.integers(1, 2**63, 200, np.uint64), RANDOM.permutation(200)
    units, identity = bootstrap.units_of(hashes, TRUTH.astype(np.uint64))
    again, same = bootstrap.units_of(hashes[order], (9 - TRUTH[order]).astype(np.uint64))
    assert (units[order].tolist(), identity) == (again.tolist(), same)
    assert bootstrap.units_of(hashes, None)[1] != identity


@pytest.mark.slow
def test_the_intervals_cover_the_truth_only_if_the_groups_are_resampled(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)
    case = coverage.Case(20, 20)
    assert all(0.87 <= share < 1 for share in coverage.coverage(case, 100).values())
    assert coverage.coverage(coverage.Case(10, 100, knows_the_groups=False), 20)["rmse"] < 0.7
