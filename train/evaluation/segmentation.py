"""Scoring masks by a linear probe on the feature map.

The probe learns from a bounded number of patches. Each rank then predicts its own images' masks,
and keeps only their counts of pixels. So no memory grows with the masks.
"""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch.utils._pytree import tree_map_only

from hpc.errors import InputError, Problem
from pipelines.decoding import masks
from pipelines.decoding.images import BadImage
from pipelines.decoding.masks import NO_CLASS
from pipelines.formats import Split
from pipelines.reading.reader import Indices
from train.evaluation import metrics, probes
from train.evaluation.features import Walk
from train.evaluation.held_out import Selection
from train.evaluation.judging import Judged, spread_over

EXAMPLES, EXAMPLE_SIDE = 6, 160


@dataclass(frozen=True)
class Segmenter:
    chosen: Selection
    bank: Walk
    queries: Walk

    def judge(self) -> Judged | None:
        """All ranks must call this. Only rank 0 gets a result."""
        network, world = self.bank.network, self.bank.world
        probe = self._fitted()
        world.wait()
        probe = world.from_rank_zero(tree_map_only(torch.Tensor, torch.Tensor.cpu, probe))
        probe = tree_map_only(torch.Tensor, lambda each: each.to(network.device), probe)
        indices = self.chosen.queries
        shown = {*indices[spread_over(len(indices), EXAMPLES)].tolist()}

        def counted(maps: torch.Tensor, images: Indices) -> list[Any]:
            pairs = zip(maps, images.tolist(), strict=True)
            return [self._counted(probe, own, at, is_shown=at in shown) for own, at in pairs]

        batches = self.queries.over(indices, network.feature_maps, counted)
        if not (found := [each for batch in batches for each in batch]):
            return None
        right, true, predicted = np.stack([counts for counts, _ in found], 1)
        own, details = metrics.segmentation(right, true, predicted)
        classes = [*map(masks.name_of, self.chosen.mask_values.tolist())]
        examples = [example for _, example in found if example]
        pixels = {"right_pixels": right, "true_pixels": true, "predicted_pixels": predicted}
        return Judged(
            metrics=[own],
            tuned={"linear_lr": probe.rate},
            details={"classes": classes, "masks": details | {"examples": examples}},
            predictions={"classes": np.array(classes), **pixels},
        )

    def _fitted(self) -> Any:
        """Return the probe on rank 0. Each image gives an equal share of the patches."""
        network, indices = self.bank.network, self.chosen.bank
        most = self.bank.recipe.eval.bank_patches // len(indices)

        def sampled(maps: torch.Tensor, images: Indices) -> list[Any]:
            pairs = zip(maps, images.tolist(), strict=True)
            return [self._patches(own, at, most) for own, at in pairs]

        rows, labels, count = torch.empty(0), torch.empty(most * len(indices), dtype=torch.long), 0
        for batch in self.bank.over(indices, network.feature_maps, sampled):
            for features, classes in batch:
                if not len(rows):
                    rows = torch.empty(len(labels), features.shape[1], dtype=network.dtype)
                at = slice(count, count := count + len(classes))
                rows[at], labels[at] = torch.from_numpy(features), torch.from_numpy(classes)
        if self.bank.world.rank != 0:
            return None
        if len(labels[:count].unique()) < 2:
            raise InputError(
                f"the patches of {self.chosen.set.paths[0]} have fewer than two classes.\nA patch "
                "has the class of most of its pixels. For small objects, raise views.eval_size."
            )
        outputs = len(self.chosen.mask_values)
        return probes.fit_logistic(
            probes.Bank(rows[:count], labels[:count], outputs, network.device)
        )

    def _patches(self, features: torch.Tensor, index: int, most: int) -> tuple[Any, Any]:
        """Return some patches' features, each with the class of most of its pixels."""
        truth, side = self._classes("train", index), len(features)
        if min(truth.shape) < side:
            truth = truth.repeat(side, 0).repeat(side, 1)
        rows, columns = ((2 * np.arange(n) + 1) * side // (2 * n) for n in truth.shape)
        kinds = len(self.chosen.mask_values) + 1  # The first is NO_CLASS.
        cells = (rows[:, None] * side + columns) * kinds + truth + 1
        counts = np.bincount(cells.ravel(), minlength=side**2 * kinds).reshape(-1, kinds)[:, 1:]
        known = np.random.RandomState(index).permutation(np.flatnonzero(counts.any(1)))[:most]
        return features.flatten(0, 1).cpu().numpy()[known], counts[known].argmax(1)

    def _counted(
        self, probe: probes.Linear, features: torch.Tensor, index: int, *, is_shown: bool
    ) -> tuple[NDArray[np.int32], dict[str, Any] | None]:
        """Return the right, the true and the predicted pixels of each class, and any example."""
        truth = self._classes("val", index)
        predicted = probe.present[_winners(probe.logits(features), truth.shape)].cpu().numpy()
        true, said = truth[truth != NO_CLASS], predicted[truth != NO_CLASS]
        classes = len(self.chosen.mask_values)
        counts = [np.bincount(x, minlength=classes) for x in (true[true == said], true, said)]
        if not is_shown:
            return np.array(counts, np.int32), None
        example = {"image": index, "name": self.chosen.set.val.name(index)}
        pictures = {"truth": _small_picture(truth), "predicted": _small_picture(predicted)}
        return np.array(counts, np.int32), example | pictures

    def _classes(self, split: Split, index: int) -> NDArray[np.int64]:
        try:
            values = self.chosen.set.masks[split].read(index)
        except BadImage as bad:
            raise Problem(f"a mask of {self.chosen.set.paths[0]} has become bad: {bad}.") from None
        return np.where(values == NO_CLASS, NO_CLASS, self.chosen.mask_values.searchsorted(values))


def _winners(logits: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Enlarge (rows, columns, classes) bilinearly, a few classes at a time, and return the best."""
    at_once = max(1, probes.MOST_VALUES // (shape[0] * shape[1]))
    best, winners = logits.new_full(shape, -torch.inf), logits.new_zeros(shape, dtype=torch.long)
    for first in range(0, logits.shape[2], at_once):
        planes = logits[None, ..., first : first + at_once].permute(0, 3, 1, 2)
        values, own = F.interpolate(planes, shape, mode="bilinear")[0].max(0)
        best, winners = best.maximum(values), torch.where(values > best, first + own, winners)
    return winners


def _small_picture(classes: NDArray[np.int64]) -> str:
    """Return a PNG in base 64, with 0 for no class and each class's number plus 1."""
    step = -(-max(classes.shape) // EXAMPLE_SIDE)
    small = classes[step // 2 :: step, step // 2 :: step] if min(classes.shape) > step else classes
    Image.fromarray((small + 1).astype(np.uint16)).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()
