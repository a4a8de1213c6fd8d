"""Signs of health that need no labels."""

import torch

from train.distributed.collectives import my_share, sum_over_ranks

EVERY_STEPS = 100
SAMPLE = 256

COLLAPSED_RANK = 1.5
"""Features that all lie on one line have an effective rank of 1."""

GRACE = 0.1
"""No collapse is reported during this first fraction of a run, nor in the first EVERY_STEPS steps.
"""


def effective_rank(features: torch.Tensor, batch_size: int) -> float:
    """Return the exponential of the entropy of the singular values, for the batch's first images.

    `features` has a row for each of this rank's images. Every rank must call this.
    """
    sample = features.new_zeros(min(SAMPLE, batch_size), features.shape[1], dtype=torch.float32)
    own = sample[my_share(batch_size)]
    own[:] = features[: len(own)]
    rows = sum_over_ranks(sample).cpu().double().nan_to_num()
    values = torch.linalg.eigvalsh(rows @ rows.T).clamp(min=0).sqrt()
    return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())


def collapse(line: dict[str, float], batch_size: int, total_steps: int) -> str | None:
    """Return the sign of a collapse in a line of metrics, if it has one."""
    if line["step"] < max(EVERY_STEPS, GRACE * total_steps) or "contrastive_top1" not in line:
        return None
    if line.get("effective_rank", COLLAPSED_RANK) < COLLAPSED_RANK:
        return f"their effective rank is {line['effective_rank']:.1f}"
    chance = 1 / (2 * batch_size - 1)
    if batch_size >= 32 and line["contrastive_top5"] <= 5 * chance:
        return "a view finds its partner no better than by chance"
    return None
