"""kNN and a linear probe on frozen features. The bank is the labelled set that they learn from.

The bank stays in the host's memory, and goes to the device a piece at a time. The probabilities
come back for a few queries at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Bank:
    rows: torch.Tensor
    labels: torch.Tensor
    classes: int
    device: torch.device


def knn(bank: Bank, queries: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield each class's share of the votes of the nearest neighbours, weighted by similarity."""
    chunks = F.normalize(queries.to(bank.device)).split(QUERY_CHUNK)
    best = [(chunk[:, :0], chunk[:, :0].long()) for chunk in chunks]
    for first in range(0, len(bank.rows), BANK_CHUNK):
        rows = F.normalize(bank.rows[first : first + BANK_CHUNK].to(bank.device))
        labels = bank.labels[first : first + BANK_CHUNK].to(bank.device)
        for number, (chunk, so_far) in enumerate(zip(chunks, best, strict=True)):
            heartbeat.beat("scoring by kNN", alone=True)
            new, nearest = (chunk @ rows.T).topk(min(KNN_NEIGHBOURS, len(rows)), sorted=False)
            both = torch.cat([so_far[0], new], 1)
            voters = torch.cat([so_far[1], labels[nearest]], 1)
            similarity, kept = both.topk(min(KNN_NEIGHBOURS, both.shape[1]), sorted=False)
            best[number] = similarity, voters.gather(1, kept)
    similarity, voters = (torch.cat(column).cpu() for column in zip(*best, strict=True))
    count = rows_at_once(bank.classes)
    for near, own in zip(similarity.split(count), voters.split(count), strict=True):
        votes = near.new_zeros(len(near), bank.classes)
        yield votes.scatter_add_(1, own, (near / KNN_TEMPERATURE).softmax(1))


def rows_at_once(columns: int) -> int:
    return min(QUERY_CHUNK, max(1, MOST_VALUES // columns))


def linear(bank: Bank, queries: torch.Tensor) -> tuple[Iterator[torch.Tensor], float]:
    """Fit logistic regression on standardised features, by Adam at several rates at once.

    Return the probabilities at the rate that did best on a held-out part of the bank, and the rate.
    The penalty is half the squared weights against the summed loss: C = 1 in the usual terms.
    """
    std, mean = (each.to(bank.device) for each in torch.std_mean(bank.rows, 0, correction=0))
    present, numbers = bank.labels.unique(return_inverse=True)
    count = rows_at_once(len(PROBE_RATES) * len(present))
    rates = mean.new_tensor(PROBE_RATES)[:, None, None]
    weights = mean.new_zeros(len(rates), len(present), len(mean) + 1)  # with the bias

    def standardized(rows: torch.Tensor) -> torch.Tensor:
        heartbeat.beat("fitting the linear probe", alone=True)
        return F.pad((rows.to(bank.device) - mean) / std.clamp(min=1e-6), (0, 1), value=1).T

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
        for part in chosen.split(count):
            rows = standardized(bank.rows[part])
            errors = (weights @ rows).softmax(1)
            errors[:, numbers[part], torch.arange(len(part))] -= 1
            moved.grad += errors @ rows.T / len(chosen)
        moved.grad[..., :-1] += weights[..., :-1] / len(taught)
        adam.param_groups[0]["lr"] = (1 + math.cos(math.pi * step / steps)) / 2
        adam.step()
        weights = rates * moved

    losses = mean.new_zeros(len(rates))
    for chosen in (held if len(held) else taught).split(count):
        logits = weights @ standardized(bank.rows[chosen])
        labels = numbers[chosen].to(bank.device).expand(len(rates), 1, -1)
        losses -= logits.log_softmax(1).gather(1, labels).sum((1, 2))
    best = int(losses.argmin())

    def answers(rows: torch.Tensor) -> torch.Tensor:
        shares = (weights[best] @ standardized(rows)).T.cpu().double().softmax(1)
        return shares.new_zeros(len(rows), bank.classes).index_copy_(1, present, shares)

    return map(answers, queries.split(rows_at_once(bank.classes))), PROBE_RATES[best]
