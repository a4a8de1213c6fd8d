"""95% intervals from a score's bootstrap resamples, and paired comparisons of two scores.

The resamples depend only on the images. So two models that were scored on the same images have the
same ones, and the difference of their values in each resample is a paired bootstrap.
"""

import base64
import statistics
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hpc.state import metric_names
from hpc.state.scores import Score

Verdict = Literal["better", "worse", "no clear difference"]


class Difference(NamedTuple):
    metric: str
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if not (self.low > 0 or self.high < 0):
            return "no clear difference"
        return "better" if metric_names.sign(self.metric) * self.value > 0 else "worse"

    def __str__(self) -> str:
        value, low, high = (metric_names.as_number(self.metric, each, "+") for each in self[1:])
        return f"{value} [{low}, {high}] {self.verdict}"


def interval(value: float, resamples: Sequence[float], widening: float) -> tuple[float, float]:
    """Return the resamples' central 95%, with its distances from `value` times `widening`."""
    low, *_, high = statistics.quantiles(resamples, n=40)
    return value - widening * max(0, value - low), value + widening * max(0, high - value)


def packed(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def difference(score: Score, other: Score, metric: str) -> Difference | None:
    """Return by how much a score is above another, or None if they can't be compared in pairs."""
    if not (are_paired(score, other) and all(metric in x["resamples"] for x in (score, other))):
        return None
    own, theirs = (base64.b64decode(each["resamples"][metric]) for each in (score, other))
    pairs = zip(struct.iter_unpack("<f", own), struct.iter_unpack("<f", theirs), strict=True)
    value, widening = score[metric] - other[metric], score["resamples"]["widening"]
    return Difference(metric, value, *interval(value, [x - y for (x,), (y,) in pairs], widening))


def are_paired(score: Score, other: Score) -> bool:
    """Whether both have the same images, labels, groups and bank. Their views may differ."""
    own, theirs = (each.get("resamples", {}).get("of") for each in (score, other))
    return own is not None and own == theirs


def with_its_interval(score: Score, metric: str) -> str:
    """Return text such as "81.7% [79.2, 84.0]"."""
    text = metric_names.as_text(metric, score[metric])
    if f"{metric}_low" not in score:
        return text
    low, high = (metric_names.as_number(metric, score[f"{metric}_{x}"]) for x in ("low", "high"))
    return f"{text} [{low}, {high}]"
