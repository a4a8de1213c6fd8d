"""The ways to predict classes from frozen features. Each one in the table is scored alike."""

import logging
from collections.abc import Callable, Iterable

import torch

from train.evaluation import probes
from train.evaluation.probes import Bank
from train.network import Network

log = logging.getLogger(__name__)

Predicted = tuple[Iterable[torch.Tensor], dict[str, float]]
"""The probabilities of the classes, for a few queries at a time, and any tuned settings."""


def _own_head(network: Network, bank: Bank, queries: torch.Tensor) -> Predicted | None:
    if not network.model.classifies:
        return None
    pieces = queries.split(probes.rows_at_once(bank.classes))
    return (head_outputs(network, rows).softmax(1) for rows in pieces), {}


def _knn(network: Network, bank: Bank, queries: torch.Tensor) -> Predicted | None:
    return (probes.knn(bank, queries), {}) if len(bank.rows) else None


def _linear(network: Network, bank: Bank, queries: torch.Tensor) -> Predicted | None:
    if not (present := len(bank.labels.unique())):
        return None
    if present * bank.rows.shape[1] > probes.MOST_WEIGHTS:
        log.warning(f"{present:,} classes are too many for the linear probe.")
        return None
    probabilities, rate = probes.linear(bank, queries)
    return probabilities, {"lr": rate}


CLASSIFIERS: dict[str, Callable[[Network, Bank, torch.Tensor], Predicted | None]] = {
    "classifier": _own_head,
    "knn": _knn,
    "linear": _linear,
}
"""A name begins its metrics, as in `knn_top1`. A function returns None if it does not apply."""


def head_outputs(network: Network, rows: torch.Tensor) -> torch.Tensor:
    """Predict with the model's own head, and average the logits over an image's views."""
    with network.frozen():
        views = rows.to(network.device).unflatten(1, (-1, network.model.width))
        logits: torch.Tensor = network.model.get_submodule("head")(views).mean(1)
    return logits.cpu().double()
