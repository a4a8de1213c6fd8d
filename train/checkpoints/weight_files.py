"""Reading the tensors of any tool's checkpoint, without running the code that a pickle names."""

import argparse
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hpc.errors import InputError

_DAMAGE = (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError, ValueError)
DEEPEST = 10


def read(path: Path) -> dict[str, torch.Tensor]:
    """Return every tensor, under the keys that lead to it, joined by dots."""
    import safetensors.torch  # Training from random weights works without it.

    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        file = _without_torchscript(path)
        with torch.serialization.safe_globals(_stand_ins(file)):
            mapped = isinstance(file, Path) and zipfile.is_zipfile(file)
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
            found = dict(tensors_in(content))
    except (*_DAMAGE, zipfile.BadZipFile, safetensors.SafetensorError):
        found = {}
    if not found:
        raise InputError(
            f"model.weights is {path}, which is damaged, or holds more than tensors.\n"
            "Save a plain state_dict: loading anything else could run code."
        )
    return found


def tensors_in(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield ".".join(keys), content
    elif isinstance(content, Mapping) and len(keys) < DEEPEST:
        for key, value in content.items():
            yield from tensors_in(value, (*keys, str(key)))


def _without_torchscript(path: Path) -> Path | io.BytesIO:
    """Leave the code out of a TorchScript archive, such as OpenAI's CLIP. What remains is a plain
    checkpoint of the modules' attributes."""
    if not zipfile.is_zipfile(path):
        return path
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if not any(name.endswith("/constants.pkl") for name in names):
            return path
        with zipfile.ZipFile(plain := io.BytesIO(), "w") as copy:
            for name in names:
                if not name.partition("/")[2].startswith(("code/", "constants")):
                    copy.writestr(name, archive.read(name))
    plain.seek(0)
    return plain


def _stand_ins(file: Path | io.BytesIO) -> list[Any]:
    """Checkpoints often hold their script's settings. Each class or function that those name is
    replaced by one that does nothing, and torch still refuses all others."""
    if isinstance(file, Path) and not zipfile.is_zipfile(file):
        return [argparse.Namespace]  # torch can't list the names in files from before 1.6.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if isinstance(file, io.BytesIO):
        file.seek(0)
    return [(_stand_in(name), name) for name in names]


def _stand_in(name: str) -> type:
    if name.startswith("__torch__."):
        return _Attributes
    return _Table if name.lower().endswith("dict") else _Inert


class _Attributes(dict[str, Any]):
    """It stands for a TorchScript module."""

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})


class _Inert(list[Any]):
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Table:
    """torch lets a pickle fill only the plain kinds of dict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()
