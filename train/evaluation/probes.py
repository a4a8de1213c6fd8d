"""kNN and linear probes on frozen features. The bank is the labelled set that they learn from.

The bank stays in the host's memory, and goes to the device a piece at a time. The probabilities
come back for a few queries at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hpc.process import heartbeat
from pipelines.plan import Plan, shuffled

KNN_NEIGHBOURS = 200
KNN_TEMPERATURE = 0.1
BANK_CHUNK, QUERY_CHUNK = 8192, 1024
MOST_VALUES = 2**23
"""No piece of logits or of votes is larger, however many classes there are."""

MOST_WEIGHTS = 50_000_000
"""The limit on the probe's classes times features. It holds each weight about 50 times."""

PROBE_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
PROBE_BATCH, PROBE_EPOCHS, PROBE_LEAST_STEPS = 512, 20, 300
HELD_OUT = 10
"""One image in so many is held out, to choose the probe's learning rate."""

RIDGE_PENALTIES = tuple(10 ** (half / 2) for half in range(-2, 13))
FEWEST_DRAWS, CLASS_DRAWS = 10, 400
"""Sets of a few labels are drawn until there are so many, and so many over all the classes. With
two classes, ten draws leave a point of chance in a comparison, which its interval does not show."""


@dataclass(frozen=True)
class Bank:
    rows: torch.Tensor
    labels: torch.Tensor
    """Each image's class, or else a row with its value for each output."""

    outputs: int
    device: torch.device

    @property
    def has_classes(self) -> bool:
        return self.labels.ndim == 1


class Scaler(NamedTuple):
    """It standardises features as those of a bank are."""

    std: torch.Tensor
    mean: torch.Tensor

    @classmethod
    def of(cls, bank: Bank) -> "Scaler":
        std, mean = torch.std_mean(bank.rows, 0, correction=0)
        return cls(std.clamp(min=1e-6).to(bank.device), mean.to(bank.device))

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        heartbeat.beat("fitting the linear probe", alone=True)
        return (rows.to(self.mean.device) - self.mean) / self.std


class Linear(NamedTuple):
    weight: torch.Tensor
    """It has a row for each of the outputs that are `present`, with the bias at its end."""

    scaler: Scaler
    present: torch.Tensor
    rate: float

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        return F.linear(self.scaler(rows), self.weight[:, :-1], self.weight[:, -1])


def knn(bank: Bank, queries: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the mean label of the nearest neighbours, weighted by similarity. For classes, that is
    each one's share of the votes."""
    chunks = F.normalize(queries.to(bank.device)).split(QUERY_CHUNK)
    best = [(chunk[:, :0], chunk[:, :0].long()) for chunk in chunks]
    for first in range(0, len(bank.rows), BANK_CHUNK):
        rows = F.normalize(bank.rows[first : first + BANK_CHUNK].to(bank.device))
        for number, (chunk, so_far) in enumerate(zip(chunks, best, strict=True)):
            heartbeat.beat("scoring by kNN", alone=True)
            new, nearest = (chunk @ rows.T).topk(min(KNN_NEIGHBOURS, len(rows)), sorted=False)
            both = torch.cat([so_far[0], new], 1)
            voters = torch.cat([so_far[1], first + nearest], 1)
            similarity, kept = both.topk(min(KNN_NEIGHBOURS, both.shape[1]), sorted=False)
            best[number] = similarity, voters.gather(1, kept)
    similarity, voters = (torch.cat(column).cpu() for column in zip(*best, strict=True))
    count = rows_at_once(bank.outputs * (1 if bank.has_classes else KNN_NEIGHBOURS))
    for near, own in zip(similarity.split(count), voters.split(count), strict=True):
        shares, labels = (near / KNN_TEMPERATURE).softmax(1), bank.labels[own]
        if bank.has_classes:
            yield near.new_zeros(len(near), bank.outputs).scatter_add_(1, labels, shares)
        else:
            yield torch.einsum("qn,qno->qo", shares.to(labels.dtype), labels)


def rows_at_once(columns: int) -> int:
    return min(QUERY_CHUNK, max(1, MOST_VALUES // columns))


def linear(bank: Bank, queries: torch.Tensor) -> tuple[Iterator[torch.Tensor], float]:
    """Return the probabilities that logistic regression gives, and its learning rate."""
    probe = fit_logistic(bank)

    def answers(rows: torch.Tensor) -> torch.Tensor:
        logits = probe.logits(rows).cpu().double()
        shares = logits.softmax(1) if bank.has_classes else logits.sigmoid()
        return shares.new_zeros(len(rows), bank.outputs).index_copy_(1, probe.present, shares)

    return map(answers, queries.split(rows_at_once(bank.outputs))), probe.rate


def fit_logistic(bank: Bank) -> Linear:
    """Fit logistic regression on standardised features, by Adam at several rates at once.

    The rate that does best on a held-out part of the bank wins. The penalty is half the squared
    weights against the summed loss: C = 1 in the usual terms.
    """
    scaler, present, labels = Scaler.of(bank), torch.arange(bank.outputs), bank.labels
    if bank.has_classes:
        present, labels = labels.unique(return_inverse=True)
    count = rows_at_once(len(PROBE_RATES) * len(present))
    rates = scaler.mean.new_tensor(PROBE_RATES)[:, None, None]
    weights = rates.new_zeros(len(rates), len(present), len(scaler.mean) + 1)  # with the bias

    def inputs_and_truth(part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both have a column for each image."""
        own = labels[part].to(bank.device)
        truth = F.one_hot(own, len(present)) if bank.has_classes else own
        return F.pad(scaler(bank.rows[part]), (0, 1), value=1).T, truth.T.to(weights.dtype)

    mixed = torch.tensor(shuffled(0, 0, len(bank.rows)))
    held, taught = mixed.tensor_split([len(mixed) // HELD_OUT])
    plan = Plan(seed=0, images=len(taught), batch_size=min(PROBE_BATCH, len(taught)))
    steps = max(PROBE_LEAST_STEPS, PROBE_EPOCHS * plan.steps_per_epoch)
    # Adam's steps don't depend on the gradient's scale, so one optimiser serves every rate.
    moved = torch.zeros_like(weights)
    adam = torch.optim.Adam([moved], fused=True)
    for step in range(steps):
        chosen = taught[torch.tensor(plan.batch(step))]
        moved.grad = torch.zeros_like(weights)
        for rows, truth in map(inputs_and_truth, chosen.split(count)):
            logits = weights @ rows
            errors = (logits.softmax(1) if bank.has_classes else logits.sigmoid()) - truth
            moved.grad += errors @ rows.T / len(chosen)
        moved.grad[..., :-1] += weights[..., :-1] / len(taught)
        adam.param_groups[0]["lr"] = (1 + math.cos(math.pi * step / steps)) / 2
        adam.step()
        weights = rates * moved

    losses = rates.new_zeros(len(rates))
    for rows, truth in map(inputs_and_truth, (held if len(held) else taught).split(count)):
        logits = weights @ rows
        partitions = logits.logsumexp(1, keepdim=True) if bank.has_classes else F.softplus(logits)
        losses += partitions.sum((1, 2)) - (logits * truth).sum((1, 2))
    best = int(losses.argmin())
    return Linear(weights[best], scaler, present, PROBE_RATES[best])


def ridge(bank: Bank, queries: torch.Tensor) -> Iterator[torch.Tensor]:
    """Fit ridge regression on standardised features. Each output takes the penalty with the lowest
    leave-one-out error."""
    scaler, centre = Scaler.of(bank), bank.labels.mean(0)
    count = rows_at_once(max(bank.rows.shape[1], len(RIDGE_PENALTIES) * bank.outputs))

    def pieces() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows, labels in zip(bank.rows.split(count), bank.labels.split(count), strict=True):
            yield scaler(rows).double(), (labels - centre).to(bank.device)

    gram = torch.zeros(2 * [bank.rows.shape[1]], dtype=torch.float64, device=bank.device)
    cross = gram.new_zeros(len(gram), bank.outputs)
    for rows, labels in pieces():
        gram, cross = gram + rows.T @ rows, cross + rows.T @ labels
    variances, axes = torch.linalg.eigh(gram.nan_to_num())
    shrinking = 1 / (variances.clamp(min=0) + gram.new_tensor(RIDGE_PENALTIES)[:, None])
    weights = shrinking[..., None] * (axes.T @ cross)  # (penalties, axes, outputs)
    errors = gram.new_zeros(len(weights), bank.outputs)
    for rows, labels in pieces():
        leverages = shrinking @ (turned := rows @ axes).square().T + 1 / len(bank.rows)
        errors += ((labels - turned @ weights) / (1 - leverages[..., None])).square().sum(1)
    best = axes @ weights.take_along_dim(errors.argmin(0)[None, None], 0)[0]
    return ((scaler(rows).double() @ best).cpu() + centre for rows in queries.split(count))


def from_few_labels(
    bank: Bank, queries: torch.Tensor, truth: torch.Tensor, shots: int
) -> torch.Tensor:
    """Return how often each query is nearest to the mean of a few images of its own class.

    Features are compared by their cosine, once the bank's mean is taken off.
    """
    mean, right = bank.rows.mean(0), torch.zeros(len(queries), dtype=torch.float64)
    present, numbers, sizes = bank.labels.unique(return_inverse=True, return_counts=True)
    is_taken = (
        torch.arange(len(numbers)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes) < shots
    )
    draws = max(FEWEST_DRAWS, CLASS_DRAWS // len(present))
    for draw in range(draws):
        heartbeat.beat("scoring from a few labels", alone=True)
        mixed = torch.tensor(shuffled(0, draw, len(numbers)))
        chosen = mixed[numbers[mixed].argsort(stable=True)][is_taken]
        sums = mean.new_zeros(len(present), len(mean))
        sums.index_add_(0, numbers[chosen], F.normalize(bank.rows[chosen] - mean))
        centres = F.normalize(sums).to(bank.device)
        pieces = queries.split(rows_at_once(len(present)))
        nearest = [((rows - mean).to(bank.device) @ centres.T).argmax(1).cpu() for rows in pieces]
        right += present[torch.cat(nearest)] == truth
    return right / draws
