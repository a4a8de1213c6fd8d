"""From gradients to new weights: loss scaling, clipping, the rates and the optimiser's state."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpc.errors import InputError
from train.learning import optim
from train.methods import Step
from train.network import Network
from train.settings.recipe import TrainingRecipe


class Updater:
    def __init__(self, recipe: TrainingRecipe, network: Network, first: Step) -> None:
        self._recipe, self._method, parallel = recipe, network.model, network.parallel
        self._parallel = parallel
        trained = optim.trained_parameters(self._method).items()
        self._trained = {name: parallel.held(name, each) for name, each in trained}
        together: dict[bool, list[torch.nn.Parameter]] = {}
        for name, parameter in self._trained.items():
            in_encoder = name.startswith("encoder.") or optim.is_a_mask_token(name, parameter)
            together.setdefault(in_encoder and recipe.train.clip_each == "part", []).append(
                parameter
            )
        self._clipped_together = list(together.values())
        self.scaler = parallel.scaler(network.device, enabled=network.precision == torch.float16)
        self.starts_afresh = False
        """Whether the checkpoint that was loaded has no state for a parameter that is trained."""

        parts = self._method.rates(first)
        self._optimizer = optim.make_optimizer(recipe.optim, self._method, parallel, parts)
        if unknown := set(parts) - {group["part"] for group in self._optimizer.param_groups}:
            raise InputError(f"the method has a rate for {min(unknown)}, but trains no such part.")

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def update(self, step: Step) -> bool:
        """Return whether the weights were updated. In fp16, an overflow skips a step."""
        train, config = self._recipe.train, self._recipe.optim
        decay = config.weight_decay
        if config.final_weight_decay is not None:
            decay = step.cosine(decay, config.final_weight_decay)
        optim.set_rates(self._optimizer, step.lr, self._method.rates(step), decay)
        if train.clip_norm:
            self.scaler.unscale_(self._optimizer)
            for part in self._clipped_together:
                optim.clip(part, train.clip_norm, self._parallel, each=train.clip_each is True)
        taken: list[bool] = []
        with self._optimizer.register_step_post_hook(lambda *_: taken.append(True)):
            self.scaler.step(self._optimizer)
        self.scaler.update()
        return bool(taken)

    def state_dict(self) -> dict[str, Any]:
        state = {name: self._optimizer.state.get(each, {}) for name, each in self._trained.items()}
        return {
            "optimizer_name": self._recipe.optim.name,
            "optimizer": tree_map_only(torch.Tensor, self._parallel.to_save, state),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        saved = state["optimizer"]
        if set(saved) == set(range(len(self._trained))):  # Version 1 numbers the parameters.
            saved = {name: saved[number] for number, name in enumerate(self._trained)}
        is_other = state["optimizer_name"] != self._recipe.optim.name
        self.starts_afresh = is_other or bool(saved and self._trained.keys() - saved.keys())
        saved = {} if is_other else saved
        own = self._optimizer.state_dict()
        names = {parameter: name for name, parameter in self._trained.items()}
        in_order = [names[p] for group in self._optimizer.param_groups for p in group["params"]]
        moments = {
            number: tree_map_only(torch.Tensor, partial(self._held_like, name), saved[name])
            for number, name in enumerate(in_order)
            if saved.get(name)
        }
        self._optimizer.load_state_dict(own | {"state": moments})

    def _held_like(self, name: str, saved: torch.Tensor) -> torch.Tensor:
        """Copy this rank's rows of a parameter's state, so that nothing refers to the file."""
        if not saved.ndim:
            return saved.clone()
        return torch.empty_like(self._trained[name]).copy_(self._parallel.rows_of(saved))
