"""The keys of a settings dataclass, and the way from text under those keys to it and back."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from hpc.errors import SettingError, suggest
from hpc.settings.values import Shaped, Text, convert, mentions

_T = TypeVar("_T")

NOT_A_KEY = {"key": False}
"""The metadata of a field that the program fills in, and that no recipe can set."""


def field_types(cls: type) -> dict[str, Any]:
    keys = (field.name for field in dataclasses.fields(cls) if field.metadata != NOT_A_KEY)
    return {name: _hints(cls)[name] for name in keys}


def required_keys(cls: type) -> set[str]:
    none = (dataclasses.MISSING, dataclasses.MISSING)
    return {x.name for x in dataclasses.fields(cls) if (x.default, x.default_factory) == none}


@cache
def _hints(cls: type) -> dict[str, Any]:
    """In a user's own class, the annotations may be strings."""
    return typing.get_type_hints(cls, include_extras=True)


def is_section(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind)


def is_table(kind: Any) -> bool:
    """Whether the field holds names of the user's choosing, as `container.env` does."""
    return typing.get_origin(kind) is dict


def all_keys(cls: type, prefix: str = "") -> Iterator[str]:
    for name, kind in field_types(cls).items():
        yield prefix + name
        if is_section(kind):
            yield from all_keys(kind, f"{prefix}{name}.")


def type_of(cls: type, key: str, prefix: str = "") -> Any:
    """Return the type of a dotted key, or raise an error that names the nearest valid key.

    `prefix` is where `cls` stands in the recipe.
    """
    kind: Any = cls
    names = key.removeprefix(prefix).split(".")
    for depth, name in enumerate(names, 1):
        if is_section(kind) and name in field_types(kind):
            kind = field_types(kind)[name]
        elif is_table(kind) and name:
            if is_section(kind := typing.get_args(kind)[1]):
                cls, prefix = kind, key.removesuffix(".".join(names[depth:]))
        else:
            raise SettingError(key, "is not a recipe key." + _nearest_key(cls, key, prefix))
    return kind


def _nearest_key(cls: type, key: str, prefix: str) -> str:
    keys = list(all_keys(cls, prefix))
    section, _, name = key.rpartition(".")
    misplaced = [known for known in keys if known.endswith(f".{name}")]
    if misplaced:
        return suggest(key, misplaced) or f" Did you mean {misplaced[0]}?"
    siblings = {k.rpartition(".")[2]: k for k in keys if k.rpartition(".")[0] == section}
    begun = [known for short, known in siblings.items() if len(name) > 2 and name in short]
    if begun:
        return f" Did you mean {begun[0]}?"
    if suggest(name, siblings) or not siblings:
        return suggest(key, siblings.values() or keys)
    return f" Choose from: {', '.join(siblings.values())}."


def list_depth(kind: Any) -> int:
    """Return how deep lists can nest in a value of this type."""
    inner = max(map(list_depth, typing.get_args(kind)), default=0)
    return inner + (typing.get_origin(kind) is tuple)


def build(cls: type[_T], values: Mapping[str, Text], prefix: str = "") -> _T:
    """Make a dataclass, and those inside it, from text under dotted keys."""
    arguments: dict[str, Any] = {}
    required = required_keys(cls)
    for name, kind in field_types(cls).items():
        key = prefix + name
        given = [entry for entry in values if entry.startswith(f"{key}.")]
        if is_section(kind):
            arguments[name] = build(kind, values, f"{key}.")
        elif is_table(kind) and is_section(section := typing.get_args(kind)[1]):
            inside = (entry.removeprefix(f"{key}.") for entry in given)
            names = dict.fromkeys(entry.partition(".")[0] for entry in inside)
            arguments[name] = {each: build(section, values, f"{key}.{each}.") for each in names}
        elif is_table(kind):
            arguments[name] = {
                entry.removeprefix(f"{key}."): convert(entry, text, typing.get_args(kind)[1])
                for entry in given
                if (text := values[entry]) is not None
            }
        elif key in values:
            arguments[name] = convert(key, values[key], kind)
        elif name in required:
            raise SettingError(key, "must be given.")
    try:
        return cls(**arguments)
    except SettingError as error:
        raise SettingError(prefix + error.key, error.complaint) from None


def check_bounds(section: Any) -> None:
    """For the `__post_init__` of a section that is also built in Python, and not only from text."""
    for name, kind in field_types(type(section)).items():
        value = getattr(section, name)
        if mentions(kind, typing.Annotated) and value is not getattr(type(section), name, None):
            convert(name, value, kind)


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return a dataclass's values under dotted keys, as plain data."""
    flat: dict[str, Any] = {}
    for name in field_types(type(section)):
        value = getattr(section, name)
        if is_section(value):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = _plain(value)
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: flatten(x) if is_section(x) else _plain(x) for name, x in value.items()}
    return str(value) if isinstance(value, Path | Shaped) else value
