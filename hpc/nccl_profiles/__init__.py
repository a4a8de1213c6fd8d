"""What to tell NCCL on each kind of network. A profile is a module with two functions:

fits(node) -> bool
settings(node) -> list[Setting]
"""

import importlib
from dataclasses import dataclass
from typing import Literal, get_args

from hpc.nccl_profiles.hardware import Node

Profile = Literal["slingshot", "efa", "azure", "infiniband", "roce", "ethernet"]
"""The modules of this package. `auto` takes the first that fits a node."""


@dataclass(frozen=True)
class Setting:
    name: str
    value: str
    reason: str


def detect(node: Node) -> str:
    names: tuple[str, ...] = get_args(Profile)
    return next(name for name in names if importlib.import_module(f"{__name__}.{name}").fits(node))


def settings_of(profile: str, node: Node) -> list[Setting]:
    return list(importlib.import_module(f"{__name__}.{profile}").settings(node))
