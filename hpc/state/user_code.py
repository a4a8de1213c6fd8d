"""Importing a user's own `module:name`, from the run's copy of `run.code` if it has one."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from hpc import catalog
from hpc.errors import InputError, MissingPackage
from hpc.settings.config import RunConfig
from hpc.state import snapshot


def load(key: str, name: str, run: RunConfig) -> Any:
    """`key` is the recipe key whose value is `name`."""
    module, _, attributes = name.partition(":")
    roots = tuple(map(str, snapshot.import_roots(run)))
    try:
        found: Any = _imported(module, roots, snapshot.taken_at(run))
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        text = f"{key} is {name}, which can't be imported: {error}."
        if isinstance(error, ModuleNotFoundError) and error.name != module.partition(".")[0]:
            raise MissingPackage(text) from None
        advice = "\nPut its file in the working folder, and in run.code."
        raise InputError(text + advice * isinstance(error, ImportError)) from None
    return found


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # It is built in, or no function.
        return {}


@cache
def _imported(module: str, roots: tuple[str, ...], version: object) -> ModuleType:
    """Two runs may each have their own mine.py, so each run's modules are kept apart."""
    importlib.invalidate_caches()
    top = module.partition(".")[0]
    if not PathFinder.find_spec(top, roots):
        return importlib.import_module(module)
    names = {top, *(each.name for each in pkgutil.iter_modules(roots))} - set(catalog.PACKAGES)
    earlier = catalog.take_out(names)
    sys.path[:0] = roots
    try:
        return importlib.import_module(module)
    finally:
        del sys.path[: len(roots)]
        sys.path += roots  # A function may import a neighbour later.
        sys.modules |= earlier
