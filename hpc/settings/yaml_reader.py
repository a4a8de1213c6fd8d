"""Reading a YAML file, or the command line's overrides, into text values under dotted keys.

PyYAML only parses the structure. It would read `12:00:00` as 43200, `0123` as 83 and `no` as false,
so every value stays text here, and `values.py` converts it to its key's type.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hpc.errors import InputError, SettingError
from hpc.settings import schema
from hpc.settings.values import Names, Text, mentions
from hpc.storage import files

EXTENDS = "extends"
NULL_WORDS = ("", "~", "null", "Null", "NULL", "None")
MAX_FILE_BYTES = 200_000
MAX_NODES = 10_000
"""Aliases can make a small file expand without end."""

CHARACTERS_A_NODE = 50
"""A long value counts as several nodes."""


@dataclass(frozen=True)
class Entry:
    text: Text
    origin: str
    """Where it was set, for error messages."""


Layer = dict[str, Entry]


def from_file(path: Path, recipe_class: type) -> Layer:
    reader = _Reader(recipe_class, str(path))
    root = reader.compose(_text_of(path))
    layer: Layer = {}
    if root is not None:
        layer.update(reader.entries("", root, str(path)))
    return layer


def from_overrides(overrides: Sequence[str], recipe_class: type) -> Layer:
    layer: Layer = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f'"{override}" is not an override. Write key=value, with no spaces.')
        if key == EXTENDS:
            raise InputError("extends belongs in a recipe file, not on the command line.")
        reader = _Reader(recipe_class, None)
        kind = reader.type_of(key, reader.where(None))
        takes_many = any(mentions(kind, each) for each in (tuple, dict, Names))
        node: yaml.Node | None
        if text.startswith(("[", "{")) and (takes_many or schema.is_section(kind)):
            node = reader.compose(text)
        elif quoted := re.fullmatch(r""""([^"]*)"|'([^']*)'""", text):
            node = yaml.ScalarNode(_TEXT_TAG, quoted[1] or quoted[2] or "", style='"')
        else:
            node = yaml.ScalarNode(_TEXT_TAG, text)
        assert node is not None
        layer.update(reader.entries(key, node, reader.where(None)))
    return layer


def _text_of(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large to be a recipe (over {MAX_FILE_BYTES:,} bytes).")
    with files.open_text(path) as file:
        text = file.read(MAX_FILE_BYTES).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    # Pasting from a web page brings no-break spaces, which YAML does not take for indentation.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda run: " " * len(run[0]), text)
    return "\n".join(line.rstrip(" \t\xa0") for line in text.split("\n"))


_TEXT_TAG = "tag:yaml.org,2002:str"


class _Reader:
    """Walks YAML nodes beside the recipe's dataclasses."""

    def __init__(self, recipe_class: type, file: str | None) -> None:
        self.recipe_class = recipe_class
        self.file = file
        self.nodes_left = MAX_NODES

    def where(self, mark: Any) -> str:
        if self.file is None:
            return "command line"
        return f"{self.file}, line {mark.line + 1}" if mark else self.file

    def compose(self, text: str) -> yaml.Node | None:
        try:
            documents = [n for n in yaml.compose_all(text, yaml.BaseLoader) if not _is_null(n)]
        except yaml.MarkedYAMLError as error:
            problem = error.problem or ""
            hint = " Use spaces, not tabs." if "'\\t'" in problem else ""
            hint += " Put a path with \\ in single quotes." if "escape" in problem else ""
            raise InputError(
                f"{self.where(error.problem_mark)}: not valid YAML: {problem}.{hint}"
            ) from None
        except yaml.YAMLError:
            raise InputError(f"{self.where(None)}: not text: it has control characters.") from None
        except RecursionError:
            raise InputError(f"{self.where(None)}: nested too deeply to be a recipe.") from None
        if len(documents) > 1:
            raise InputError(f"{self.where(documents[1].start_mark)}: a second document starts.")
        return documents[0] if documents else None

    def type_of(self, key: str, origin: str) -> Any:
        if key in ("", EXTENDS):
            return str if key else self.recipe_class
        try:
            return schema.type_of(self.recipe_class, key)
        except SettingError as error:
            hint = " Did you mean extends?" if key.lower() in ("extend", "defaults") else None
            message = f"{key} is not a recipe key.{hint}" if hint else error
            raise InputError(f"{origin}: {message}") from None

    def entries(self, key: str, node: yaml.Node, origin: str) -> Iterator[tuple[str, Entry]]:
        kind = self.type_of(key, origin)
        if not (schema.is_section(kind) or schema.is_table(kind)):
            yield (
                key,
                Entry(self._value(key, node, origin, max(1, schema.list_depth(kind))), origin),
            )
        elif isinstance(node, yaml.MappingNode):
            yield from self._mapping(key, node)
        elif not _is_null(node):
            raise InputError(
                f'{origin}: {key or "a recipe"} must hold lines of "name: value", '
                "with a space after the colon."
            )

    def _mapping(self, key: str, node: yaml.MappingNode) -> Iterator[tuple[str, Entry]]:
        own: Layer = {}
        seen: dict[str, str] = {}
        for name, value in node.value:
            origin = self.where(name.start_mark)
            self._count(1, origin)
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{origin}: a key must be a plain name.")
            if name.value == "<<":
                merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for other in reversed(merged):
                    if other.start_mark.index <= node.start_mark.index < other.end_mark.index:
                        raise InputError(f"{origin}: {key or 'the recipe'} includes itself.")
                    yield from self.entries(key, other, origin)
                continue
            child = f"{key}.{name.value}" if key else name.value
            found = dict(self.entries(child, value, origin))
            for twice in [child, *found]:
                if twice in seen:
                    raise InputError(f"{origin}: {twice} is set twice (also {seen[twice]}).")
            seen |= dict.fromkeys([child, *found], origin)
            own |= found
        yield from own.items()

    def _value(self, key: str, node: yaml.Node, origin: str, depth: int) -> Text:
        if not isinstance(node, yaml.SequenceNode):
            return None if _is_null(node) else self._scalar(key, node, origin)
        self._count(len(node.value), origin)
        return [
            self._value(key, item, origin, depth - 1)
            if depth > 1 and isinstance(item, yaml.SequenceNode)
            else self._scalar(key, item, origin)
            for item in node.value
        ]

    def _count(self, nodes: int, origin: str) -> None:
        self.nodes_left -= nodes
        if self.nodes_left < 0:
            raise InputError(f"{origin}: too large, or has too many aliases, to be a recipe.")

    def _scalar(self, key: str, node: yaml.Node, origin: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise InputError(
                f"{origin}: {key} takes plain values, not nested ones. "
                'Put text that holds ": " or starts with a bracket in quotes.'
            )
        if not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null)", node.tag):
            raise InputError(f"{origin}: {key} has the YAML tag {node.tag}. Put it in quotes.")
        text: str = node.value
        self._count(len(text) // CHARACTERS_A_NODE, origin)
        if not node.style and text.startswith(("\u201c", "\u201d", "\u2018", "\u201e")):
            raise InputError(f'{origin}: {key} is in typographic quotes. Use " or none.')
        if re.search(r"[\x00-\x08\x0b-\x1f]", text):
            raise InputError(f"{origin}: {key} holds a control character. Use single quotes.")
        return text


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in NULL_WORDS
