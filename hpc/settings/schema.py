"""Converting text to typed dataclasses. Only a field's type decides how its text is read."""

import dataclasses
import math
import os
import re
import typing
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NewType, Self, TypeVar

from hpc.errors import SettingError, suggest

Verbatim = NewType("Verbatim", str)
"""Text that is passed on as written: no variable or key is substituted in it."""

Names = NewType("Names", str)
"""Names joined by commas, as Slurm takes them. A recipe may give a list instead."""

Text = str | list[Any] | None
"""A value as a recipe gives it. A list holds text, or lists of text."""

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_T = TypeVar("_T")


class Shaped(str):
    """Text that must match a pattern. In a union, other text goes on to the next type."""

    pattern: ClassVar[str]
    in_words: ClassVar[str]

    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(cls.pattern, text):
            raise ValueError(text)
        return super().__new__(cls, text)


class UsersOwn(Shaped):
    pattern, in_words = r"[\w.]+:[\w.]+", "module:name"


class Address(Shaped):
    pattern, in_words = r"[a-z-]+://.*", "a docker:// address"


NOT_A_KEY = {"key": False}
"""The metadata of a field that the program fills in, and that no recipe can set."""


def field_types(cls: type) -> dict[str, Any]:
    keys = (field.name for field in dataclasses.fields(cls) if field.metadata != NOT_A_KEY)
    return {name: _hints(cls)[name] for name in keys}


@cache
def _hints(cls: type) -> dict[str, Any]:
    """In a user's own class, the annotations may be strings."""
    return typing.get_type_hints(cls)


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


def mentions(kind: Any, part: Any) -> bool:
    """Whether `part` is `kind`, or occurs in it: `tuple[Path, ...]` mentions Path and tuple."""
    return part in (kind, typing.get_origin(kind)) or any(
        mentions(argument, part) for argument in typing.get_args(kind)
    )


def list_depth(kind: Any) -> int:
    """Return how deep lists can nest in a value of this type."""
    inner = max(map(list_depth, typing.get_args(kind)), default=0)
    return inner + (typing.get_origin(kind) is tuple)


def build(cls: type[_T], values: Mapping[str, Text], prefix: str = "") -> _T:
    """Make a dataclass, and those inside it, from text under dotted keys."""
    arguments: dict[str, Any] = {}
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
    try:
        return cls(**arguments)
    except SettingError as error:
        raise SettingError(prefix + error.key, error.complaint) from None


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


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: flatten(x) if is_section(x) else _plain(x) for name, x in value.items()}
    return str(value) if isinstance(value, Path | Shaped) else value


def convert(key: str, text: Text, kind: Any) -> Any:
    try:
        return _parse(text, kind)
    except ValueError:
        given = "empty" if text is None else f'"{text}"' if isinstance(text, str) else "a list"
        if isinstance(text, list) and mentions(kind, tuple):
            given = f"[{', '.join(map(str, text))}]"
        literals = [x for x in (kind, *typing.get_args(kind)) if typing.get_origin(x) is Literal]
        choices = [choice for literal in literals for choice in typing.get_args(literal)]
        hint = suggest(text, choices) if isinstance(text, str) else ""
        raise SettingError(key, f"is {given}, but must be {describe(kind)}.{hint}") from None


def _parse(text: Text, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        if text is None and NoneType in arguments:
            return None
        for alternative in arguments:
            try:
                return _parse(text, alternative)
            except ValueError:
                continue
    elif origin is tuple:
        items = [] if text is None else [text] if isinstance(text, str) else text
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        return tuple(_parse(*pair) for pair in zip(items, kinds, strict=True))
    elif kind is Names and text:
        names = text.split(",") if isinstance(text, str) else text
        return ",".join(name.strip() for name in names)
    elif isinstance(text, str):
        return _parse_scalar(text, kind)
    raise ValueError(text)


def _parse_scalar(text: str, kind: Any) -> Any:
    if kind in (str, Verbatim):
        return text
    if isinstance(kind, type) and issubclass(kind, Shaped):
        return kind(text)
    if kind is Path and text:
        return Path(os.path.expanduser(text)).absolute()
    word = text.strip().lower()
    if typing.get_origin(kind) is Literal and word in typing.get_args(kind):
        return word
    if kind is bool and word in BOOLEANS:
        return BOOLEANS[word]
    if kind in (int, float) and _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        number = Decimal(word)
        if kind is float or number == int(number):
            return kind(number)
    raise ValueError(text)


def describe(kind: Any) -> str:
    """Say in words what a type takes."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return " or ".join(describe(each) for each in arguments if each is not NoneType)
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(arguments)
    if origin is tuple:
        count = "" if arguments[-1] is ... else f" of {len(arguments)}"
        return f"a list{count}, each {describe(arguments[0])}"
    if origin is dict:
        return "names with values"
    return {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        Path: "a path",
        Names: "a name or a list of names",
    }.get(kind, getattr(kind, "in_words", "text"))


def check_range(section: Any, *names: str, least: float, most: float = math.inf) -> None:
    """For `__post_init__`: refuse fields outside [least, most]. Unset ones pass."""
    for name, value in _numbers(section, names):
        if not least <= value <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise SettingError(name, f"is {value}, but must be {bounds}.")


def check_positive(section: Any, *names: str) -> None:
    """For `__post_init__`: refuse fields of 0 or less. Unset ones pass."""
    for name, value in _numbers(section, names):
        if value <= 0:
            raise SettingError(name, f"is {value}, but must be above 0.")


def _numbers(section: Any, names: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    for name in names:
        if (value := getattr(section, name)) is not None:
            values = value if isinstance(value, tuple) else [value]
            yield from ((name, each) for each in values if not isinstance(each, str))
