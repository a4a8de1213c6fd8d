"""Signs of health that need no labels."""

import torch
import torch.nn.functional as F

from train.distributed.collectives import my_share, sum_over_ranks

EVERY_STEPS = 100
SAMPLE = 256

LEAST = {
    "effective_rank": 1.5,  # Features that all lie on one line have 1.
    "feature_spread": 0.02,
    "projection_rank": 2,
    "projection_spread": 0.1,
}
"""A run has collapsed if one of these metrics is lower."""

MOST_ENTROPY = 0.99

GRACE = 0.1
"""No collapse is reported during this first fraction of a run, nor in the first EVERY_STEPS steps.
"""


def signs(
    features: torch.Tensor, projections: torch.Tensor | None, batch_size: int
) -> dict[str, float]:
    """Return the metrics to log. Every rank must call this, with its (images, views, width).

    A collapse shows first in the projections, since batch norm keeps the features spread out.
    """
    found = {}
    found["effective_rank"], found["feature_spread"] = _measure(features[:, 0], batch_size)
    if projections is not None:
        rank, spread = _measure(projections[:, 0], batch_size, shortest=1)
        found |= {"projection_rank": rank, "projection_spread": spread}
    return found


def _measure(
    features: torch.Tensor, batch_size: int, shortest: float = 1e-12
) -> tuple[float, float]:
    """Return the effective rank and the spread of the rows of the batch's first images.

    The spread is their root mean square distance from their mean, once each has a length of 1. It
    is 0 if they all point the same way, and 1 if they favour no direction. Rows of less than
    `shortest` are not stretched, so that shrinking to nothing shows too.
    """
    sample = features.new_zeros(min(SAMPLE, batch_size), features.shape[1], dtype=torch.float32)
    own = sample[my_share(batch_size)]
    own[:] = features[: len(own)]
    rows = sum_over_ranks(sample).cpu().double().nan_to_num()
    rank = effective_rank(torch.linalg.eigvalsh(rows @ rows.T).clamp(min=0).sqrt())
    spread = F.normalize(rows, dim=1, eps=shortest).var(0, correction=0).sum().sqrt()
    return round(rank, 2), round(float(spread), 4)


def effective_rank(singular_values: torch.Tensor) -> float:
    """Return the exponential of the entropy of a matrix's singular values."""
    shares = singular_values / singular_values.sum().clamp(min=1e-30)
    return float(torch.special.entr(shares).sum().exp())


def collapse(line: dict[str, float], batch_size: int, total_steps: int) -> str | None:
    """Return the sign of a collapse in a line of metrics, if it has one."""
    if line["step"] < max(EVERY_STEPS, GRACE * total_steps):
        return None
    for name, least in LEAST.items():
        if line.get(name, least) < least:
            return f"the {name.replace('_', ' ')} is {line[name]:.2f}"
    if line.get("target_entropy", 0) > MOST_ENTROPY:
        return "the targets favour no prototype"
    chance = 1 / (2 * batch_size - 1)
    if batch_size >= 32 and line.get("contrastive_top5", 1) <= 5 * chance:
        return "a view finds its partner no better than by chance"
    return None
