"""An adapter for each model library. `train.settings.libraries` has the table of them.

Each imports its library only when it is used.
"""

import importlib
from typing import Any

from train.encoders.encoder import Encoder
from train.encoders.tokens import Transformer
from train.settings.libraries import LIBRARIES, library_of

_ADAPTERS: dict[str, type[Encoder]] = {
    each.adapter: importlib.import_module(f"{__name__}.{each.adapter}").Adapter
    for each in LIBRARIES
}


def adapter_for(name: str) -> type[Encoder]:
    library = library_of(name)
    assert library, f"{name} has passed the recipe's checks"
    return _ADAPTERS[library.adapter]


def transformer_in(module: Any) -> Transformer | None:
    """Every adapter is asked, since a user's own function may return any library's ViT."""
    for adapter in _ADAPTERS.values():
        if found := adapter.transformer(module):
            return found
    return None
