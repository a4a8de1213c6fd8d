"""Classifiers on frozen features. Each learns from a labelled bank, and predicts for queries."""

import torch
import torch.nn.functional as F

from hpc import heartbeat

KNN_NEIGHBOURS = 200
KNN_TEMPERATURE = 0.1
KNN_CHUNK = 1024
PROBE_ITERATIONS = 200


def knn(bank: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """The nearest by cosine vote, each with a weight that grows with its similarity."""
    bank, classes = F.normalize(bank), int(labels.max()) + 1
    predictions = []
    for chunk in F.normalize(queries).split(KNN_CHUNK):
        heartbeat.beat("scoring by kNN", alone=True)
        similarity, nearest = (chunk @ bank.T).topk(min(KNN_NEIGHBOURS, len(bank)))
        votes = chunk.new_zeros(len(chunk), classes)
        votes.scatter_add_(1, labels[nearest], (similarity / KNN_TEMPERATURE).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def linear(bank: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """Logistic regression on standardised features, by L-BFGS, which has no rate to tune.

    The penalty is half the squared weights against the summed loss: C = 1 in the usual terms.
    """
    mean, std = bank.mean(0), bank.std(0, correction=0).clamp(min=1e-8)
    bank, classes = (bank - mean) / std, int(labels.max()) + 1
    weight = bank.new_zeros(classes, bank.shape[1], requires_grad=True)
    bias = bank.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=PROBE_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> torch.Tensor:
        heartbeat.beat("fitting the linear probe", alone=True)
        solver.zero_grad()
        penalty = weight.square().sum() / (2 * len(bank))
        loss = F.cross_entropy(F.linear(bank, weight, bias), labels) + penalty
        loss.backward()
        return loss

    solver.step(objective)
    return F.linear((queries - mean) / std, weight, bias).argmax(1)
