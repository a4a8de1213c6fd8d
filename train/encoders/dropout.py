"""Random numbers that belong to an image, and dropout that uses them.

torch draws a mask for a rank's whole batch, so the result would depend on the number of ranks.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

STEPS = 2**24
"""A random number is one of so many."""

_Bits = TypeVar("_Bits", Tensor, NDArray[np.int64], int)
_BITS = 2**32 - 1
_BY_CHANNEL = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_NOISE: dict[Any, tuple[Any, bool]] = {
    torch.rand: (torch.empty, False),
    torch.randn: (torch.empty, True),
    torch.rand_like: (torch.empty_like, False),
    torch.randn_like: (torch.empty_like, True),
}
"""For each function, the one that makes a tensor of its shape, and whether it draws normals."""


class Dice:
    """Hashes numbers from each image's key, on the model's device. It has no generator, so the
    same keys and the same calls give the same numbers."""

    def __init__(self) -> None:
        self.start(torch.empty(0, dtype=torch.long))
        self.for_dropout = self.for_functions = True
        self.functions: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """The context of a forward pass. Watching every call to torch takes time, so this is
        `PerImageFunctions` only for a model that needs it."""

    def start(self, keys: Tensor, places: range | None = None, step_key: int = 0) -> None:
        """`places` has the images' positions in the global batch, which has `step_key`."""
        self.keys, self.places = keys, places or range(len(keys))
        self._step_key, self._shared_calls = step_key, 0
        self._calls = keys.new_zeros(())  # With an int, each block would be compiled anew.

    def uniforms(self, *shape: int) -> Tensor:
        """Return new numbers in [0, 1), shaped (images, *shape)."""
        self._calls = self._calls + 1
        high, low = self.keys[:, None] >> 32, self.keys[:, None] & _BITS
        places = torch.arange(math.prod(shape), device=self.keys.device)
        bits = _mixed(_mixed(places ^ _mixed(low ^ self._calls)) ^ high)
        return ((bits >> 8).float() / STEPS).view(-1, *shape)

    def shared(self, names: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a new integer below `STEPS` for each name, on the host. All ranks get the same."""
        self._shared_calls += 1
        high, low = self._step_key >> 32, self._step_key & _BITS
        return _mixed(_mixed(names ^ _mixed(low ^ self._shared_calls)) ^ high) >> 8


def _mixed(bits: _Bits) -> _Bits:
    """A hash of 32 bits. Its products fit in int64, so that every device computes the same."""
    for _ in range(2):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B & _BITS
    return (bits >> 16) ^ bits


def from_host(values: NDArray[Any], device: torch.device) -> Tensor:
    """Send what the host has chosen to the model's device, without waiting for a GPU."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class PerImage(nn.Module):
    """Takes the place of a dropout or drop-path layer. An image's rows must be neighbours."""

    def __init__(self, layer: nn.Module, dice: Dice, device: torch.device) -> None:
        super().__init__()
        self.layer, self.dice = layer, dice
        self.p = rate_of(layer)
        self._traced_p = torch.tensor([self.p], dtype=torch.float64, device=device)
        """As a tensor, the rate lets blocks with different rates share their compiled code. With no
        axis, the compiler would take it for a number, and trace the model twice."""

        self._rescales = getattr(layer, "scale_by_keep", True) and self.p < 1
        self.train(layer.training)

    def forward(self, x: Tensor) -> Any:
        if not (self.training and self.dice.for_dropout) or len(x) % len(self.dice.keys):
            return self.layer(x)
        axes = (
            x.ndim
            if isinstance(self.layer, nn.Dropout)
            else 1 + isinstance(self.layer, _BY_CHANNEL)
        )
        shape = (*x.shape[:axes], *[1] * (x.ndim - axes))
        p = self._traced_p[0] if torch.compiler.is_compiling() else self.p
        kept = self.dice.uniforms(math.prod(shape) // len(self.dice.keys)).view(shape) >= p
        return x * kept / (1 - p) if self._rescales else x * kept


class PerImageFunctions(TorchFunctionMode):
    """Within this, torch's functions for dropout and noise take their numbers from the dice."""

    def __init__(self, dice: Dice) -> None:
        super().__init__()
        self._dice = dice

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is F.dropout and options["training"] and 0 < options["p"] < 1:
            if (drawn := self._uniforms_like(args[0])) is not None:
                return args[0] * (drawn >= options["p"]) / (1 - options["p"])
        elif function in _NOISE and options.get("generator") is None:
            empty, is_normal = _NOISE[function]
            blank = empty(*args, **options)
            if (drawn := self._uniforms_like(blank)) is not None:
                # Half a step keeps the normal's inverse away from 0, where it is infinite.
                drawn = torch.special.ndtri(drawn.double() + 2**-25) if is_normal else drawn
                return drawn.to(blank)
        return function(*args, **options)

    def _uniforms_like(self, x: Tensor) -> Tensor | None:
        images = len(self._dice.keys)
        if not (self._dice.for_functions and x.ndim) or len(x) % images:
            return None
        return self._dice.uniforms(x.numel() // images).view(x.shape)


def draw_per_image(model: nn.Module, dice: Dice) -> None:
    device = next(model.parameters(), dice.keys).device
    found = {name: x for name, x in model.named_modules(remove_duplicate=False) if rate_of(x)}
    for name, layer in found.items():
        model.set_submodule(name, PerImage(layer, dice, device))


def turn_off(model: nn.Module) -> None:
    for layer in model.modules():
        if name := _rates_name(layer):
            setattr(layer, name, 0.0)


def rate_of(layer: nn.Module) -> float:
    """Return how much a layer drops, which is 0 unless it is dropout or drop-path."""
    return getattr(layer, name) if (name := _rates_name(layer)) else 0.0


def _rates_name(layer: nn.Module) -> str | None:
    """Return the name of the attribute that says how much a layer drops, if it is such a layer."""
    if isinstance(layer, (nn.Dropout, *_BY_CHANNEL)) or getattr(layer, "mode", None) == "row":
        return "p"  # The second is torchvision's StochasticDepth.
    is_drop_path = type(layer).__name__.endswith("DropPath") and hasattr(layer, "drop_prob")
    return "drop_prob" if is_drop_path else None
