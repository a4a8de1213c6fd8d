"""The types of settings. pydantic converts text to them, and checks their bounds.

A bound is declared with its field: `size: Annotated[int, Interval(ge=8, le=4096)]`.
"""

import operator
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, reduce
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, NewType, Self, Union, get_args, get_origin

import pydantic
from annotated_types import Ge, Gt, Interval

from hpc.errors import SettingError, suggest

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Interval(ge=0, le=1)]

Verbatim = NewType("Verbatim", str)
"""Text that is passed on as written: no variable or key is substituted in it."""

Names = NewType("Names", str)
"""Names joined by commas, as Slurm takes them. A recipe may give a list instead."""

Text = str | list[Any] | None
"""A value as a recipe gives it. A list holds text, or lists of text."""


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


def convert(key: str, given: Any, kind: Any) -> Any:
    """Return the value as its type has it, or raise an error that says what the key takes."""
    try:
        return _adapter(kind).validate_python(given)
    except pydantic.ValidationError as refusal:
        errors = refusal.errors()
    for error in errors:
        if error["type"].startswith(("greater_than", "less_than")):
            raise SettingError(key, f"is {error['input']}, but must be {_bounds(kind)}.")
    shown = "empty" if given is None else f'"{given}"'
    if isinstance(given, list):
        shown = f"[{', '.join(map(str, given))}]" if mentions(kind, tuple) else "a list"
    literals = [part for part in _parts(kind) if get_origin(part) is Literal]
    choices = [str(choice).lower() for literal in literals for choice in get_args(literal)]
    hint = suggest(given, choices) if isinstance(given, str) else ""
    raise SettingError(key, f"is {shown}, but must be {describe(kind)}.{hint}")


@cache
def _adapter(kind: Any) -> "pydantic.TypeAdapter[Any]":
    config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(_as_written(kind), config=config)


def _as_written(kind: Any) -> Any:
    """Return the type with pydantic's annotations for the ways in which people write a value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return Annotated[_as_written(arguments[0]), *arguments[1:]]
    if origin in (UnionType, Union):
        union = reduce(operator.or_, map(_as_written, arguments))
        has_a_choice = len({*arguments} - {NoneType}) > 1
        in_order = pydantic.Field(union_mode="left_to_right")
        return Annotated[union, in_order] if has_a_choice else union
    if origin is tuple:
        kind = GenericAlias(tuple, tuple(map(_as_written, arguments)))
    if not origin and isinstance(kind, type) and issubclass(kind, Shaped):
        return Annotated[str, pydantic.AfterValidator(kind)]
    spelling = _SPELLINGS.get(origin or kind)
    return Annotated[kind, pydantic.BeforeValidator(spelling)] if spelling else kind


def _word(given: Any) -> Any:
    return given.strip().lower() if isinstance(given, str) else given


def _choice(given: Any) -> Any:
    return False if _word(given) == "false" else _word(given)


def _with_exponent(given: Any) -> Any:
    """pydantic takes 1000.0 as a whole number, but not the text 1e3."""
    return float(given) if isinstance(given, str) and "e" in given.lower() else given


def _items(given: Any) -> Any:
    """A bare item is a list of one."""
    return [] if given is None else [given] if isinstance(given, str) else given


def _absolute(given: Any) -> Path | None:
    return Path(os.path.expanduser(given)).absolute() if given and isinstance(given, str) else None


def _joined(given: Any) -> str | None:
    names = given.split(",") if isinstance(given, str) else given
    return ",".join(name.strip() for name in names) if given else None


_SPELLINGS: dict[Any, Callable[[Any], Any]] = {
    Literal: _choice,
    bool: _word,
    int: _with_exponent,
    tuple: _items,
    Path: _absolute,
    Names: _joined,
}


def describe(kind: Any) -> str:
    """Say in words what a type takes."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{describe(arguments[0])} {_bounds(kind).replace('at ', 'of at ')}".strip()
    if origin in (UnionType, Union):
        return " or ".join(describe(each) for each in arguments if each is not NoneType)
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(map(str, arguments)).lower()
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


def _bounds(kind: Any) -> str:
    least, above, most, below = (
        next((x for part in _parts(kind) if (x := getattr(part, name, None)) is not None), None)
        for name in ("ge", "gt", "le", "lt")
    )
    if least is not None and most is not None:
        return f"from {least} to {most}"
    limits = {"at least": least, "above": above, "at most": most, "below": below}
    return " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)


def mentions(kind: Any, part: Any) -> bool:
    """Whether `part` is `kind`, or occurs in it: `tuple[Path, ...]` mentions Path and tuple."""
    return any(part in (each, get_origin(each)) for each in _parts(kind))


def _parts(kind: Any) -> Iterator[Any]:
    yield kind
    for argument in get_args(kind):
        yield from _parts(argument)
