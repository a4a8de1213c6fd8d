"""A linear classifier that learns from detached features, to show progress between evaluations."""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from train.distributed.collectives import is_alone
from train.network import Network

RATE = 0.2
"""Adam's learning rate is this, divided by the square root of the number of features."""

MOST_CLASSES = 2000
"""With more classes the probe is left out, because its gradient is all-reduced at every step. So
many labels are usually captions or the names of videos, and not classes."""

LABELLED = "online_labelled"
"""The probe gives counts. Summed over the ranks, this one divides `online_top1`."""


class OnlineProbe:
    def __init__(self, network: Network) -> None:
        shape = (len(network.model.classes), network.model.width + 1)  # with the bias
        self._weight = torch.zeros(shape, dtype=network.dtype, device=network.device)
        self._optimizer = torch.optim.Adam([self._weight], RATE / shape[1] ** 0.5, fused=True)
        self._summing: dist.Work | None = None

    def learn(
        self, features: torch.Tensor, labels: torch.Tensor, batch_size: int
    ) -> dict[str, torch.Tensor]:
        """Predict this rank's labels, and then take a step on the images that have one."""
        self._finish_update()
        features = features.to(self._weight.dtype).nan_to_num()
        rows = F.pad(F.layer_norm(features, features.shape[1:]), (0, 1), value=1)
        logits = rows @ self._weight.T
        truth = labels[:, None] == torch.arange(len(self._weight), device=labels.device)
        errors = (logits.softmax(1) - truth.to(rows.dtype)) * (labels >= 0)[:, None]
        self._weight.grad = errors.T @ rows / batch_size
        if not is_alone():
            # With 1,000 classes this is 8 MB. It travels during the next step's forward pass.
            self._summing = dist.all_reduce(self._weight.grad, async_op=True)
        return {"online_top1": (logits.argmax(1) == labels).sum(), LABELLED: (labels >= 0).sum()}

    def state_dict(self) -> dict[str, Any]:
        self._finish_update()
        return {"weight": self._weight, "optimizer": self._optimizer.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weight.copy_(state["weight"])
        own = self._optimizer.state_dict()
        self._optimizer.load_state_dict(own | {"state": copy.deepcopy(state["optimizer"])})

    def _finish_update(self) -> None:
        """Apply the last step's gradient. That needs no other rank, so rank 0 can do it to save."""
        if self._summing:
            self._summing.wait()
        self._optimizer.step()  # It does nothing if there is no gradient.
        self._weight.grad = self._summing = None
