"""SimCLR's loss, NT-Xent, over the global batch."""

import torch
import torch.nn.functional as F

from train.collectives import gather_rows, my_share


def nt_xent(projections: torch.Tensor, batch_size: int, temperature: float) -> torch.Tensor:
    """Return this rank's part of the loss. The parts add up to the mean over all 2N anchors.

    Rows 2i and 2i + 1 of `projections` are the views of this rank's image i, and `batch_size`
    counts the images of all ranks. Call it outside autocast.
    """
    anchors = F.normalize(projections.to(torch.promote_types(projections.dtype, torch.float32)))
    everyone = gather_rows(anchors.unflatten(0, (-1, 2)), batch_size).flatten(0, 1)

    mine = my_share(batch_size)
    itself = torch.arange(2 * mine.start, 2 * mine.stop, device=anchors.device)
    logits = (anchors @ everyone.T / temperature).scatter(1, itself[:, None], -torch.inf)
    return F.cross_entropy(logits, itself ^ 1, reduction="sum") / len(everyone)
