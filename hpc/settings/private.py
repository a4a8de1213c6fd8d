"""The recipe keys in which users put tokens and passwords.

No report or tracker gets these keys. In the run folder, a value that may hold a secret goes in a
file that only its owner can read.
"""

import re
from collections.abc import Mapping
from typing import Any

_NEVER = "(?!)"
_HARMLESS = {
    "cluster.setup": r"(module|ml|source|\.|conda|mamba|micromamba|spack)( +[\w./${}~@+-]+)+",
    "cluster.sbatch": r"(?!export=).*",
    "cluster.srun": r"(?!export=).*",
    "container.env": _NEVER,
    "container.image": r"(?!.*://[^/]*@).*",
    "nccl.env": r"(NCCL|GLOO|FI|OFI|UCX|TORCH)_.*",
}
"""For each key, what a line or a `name=value` looks like if it can't be a secret."""

UNSHARED = (*_HARMLESS, "run.command")
"""These keys never leave the cluster, whatever they hold."""


def secrets_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a recipe's dotted keys that may hold a secret."""
    return {
        key: settings[key]
        for key, harmless in _HARMLESS.items()
        if not all(re.fullmatch(harmless, line) for line in _lines(settings.get(key)))
    }


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    secrets = secrets_in(settings)
    return {key: value for key, value in settings.items() if key not in secrets}


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in UNSHARED}


def _lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={text}" for name, text in value.items()]
    return [value] if isinstance(value, str) else value or []
