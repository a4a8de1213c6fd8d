"""SimCLR (Chen et al., 2020): a projection head, and NT-Xent over the global batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from train.distributed.collectives import gather_rows, my_share
from train.encoders.layers import projector
from train.methods.method import Metrics, Outputs, Step, WithHead
from train.settings.config import TrainConfig
from train.settings.recipe import TrainingRecipe


class Simclr(WithHead):
    view_counts = range(2, 1000)

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        config = recipe.model
        last = nn.BatchNorm1d(config.head_out) if config.head_norm else nn.Identity()
        self.head = (
            projector(config, self.width).append(last) if config.head_layers else nn.Identity()
        )

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        return nt_xent(outputs["projections"], self.recipe.train)


def nt_xent(outputs: Tensor, config: TrainConfig) -> Metrics:
    """Return this rank's share of each metric. Summed over the ranks, they are the batch's means.

    `outputs` is [this rank's images, views, width]. Each view makes a positive pair with the next.
    As in the authors' code, the loss is the sum of the means for the two views of a pair.
    """
    own = F.normalize(outputs, dim=-1)
    everyone = gather_rows(own, config.batch_size)
    mine = my_share(config.batch_size)
    itself = torch.arange(2 * mine.start, 2 * mine.stop, device=own.device)[:, None]
    partner = itself ^ 1

    losses, rivals = [], []
    for view in range(own.shape[1] - 1):
        anchors, columns = (each[:, view : view + 2].flatten(0, 1) for each in (own, everyone))
        logits = (anchors / config.temperature @ columns.T).scatter(1, itself, -torch.inf)
        losses.append(F.cross_entropy(logits, partner[:, 0], reduction="sum"))
        # A tie counts against the partner, or a collapsed model would score in full.
        rivals.append((logits >= logits.gather(1, partner)).sum(1) - 1)
    count = 2 * config.batch_size * len(losses)
    return {
        "loss": torch.stack(losses).sum() / count * (2 if config.edition > 1 else 1),
        "contrastive_top1": (torch.cat(rivals) < 1).sum() / count,
        "contrastive_top5": (torch.cat(rivals) < 5).sum() / count,
    }
