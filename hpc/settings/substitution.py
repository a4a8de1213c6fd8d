"""Substituting variables and other keys in a recipe's text, which OmegaConf does."""

import re
from pathlib import Path
from typing import Any, get_args

from omegaconf import MissingMandatoryValue, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hpc.errors import SettingError
from hpc.settings import schema
from hpc.settings.values import Text, Verbatim, mentions
from hpc.settings.yaml_reader import Layer

_DOLLAR = "\0"
"""Stands in for a literal $ while OmegaConf resolves the rest. No setting can hold it."""


def resolve(cls: type, layer: Layer) -> dict[str, Text]:
    """Lay the settings over the defaults in OmegaConf, and substitute variables and keys."""
    tree = OmegaConf.create(schema.nest(schema.flatten(cls())))
    resolved: dict[str, Text] = {}
    key = ""
    try:
        for key, entry in layer.items():
            kind = schema.type_of(cls, key)
            OmegaConf.update(tree, key, _for_omegaconf(entry.text, kind), merge=False)
        for key in layer:
            resolved[key] = _as_text(OmegaConf.select(tree, key, throw_on_missing=True))
    except MissingMandatoryValue:
        raise SettingError(key, f"is ???, so it must be given: add {key}=...") from None
    except (OmegaConfBaseException, RecursionError) as error:
        if unset := re.search(r"Environment variable \W*(\w+)", str(error)):
            complaint = f"uses ${unset[1]}, which is not set. For a plain $, write $$."
        else:
            complaint = f"can't be resolved: {str(error).splitlines()[0]}."
        raise SettingError(key, complaint) from None
    return resolved


def _for_omegaconf(text: Text, kind: Any) -> Any:
    if not isinstance(text, str):
        return text and [_for_omegaconf(item, kind) for item in text]
    if mentions(kind, Verbatim):
        return text.replace("$", _DOLLAR)
    if mentions(kind, Path):
        text = re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", text.replace("$$", _DOLLAR))
    return re.sub(r"\$\{([A-Za-z_]\w*)\}", r"${oc.env:\1}", text.replace("$${", _DOLLAR + "{"))


def _as_text(value: Any) -> Any:
    if OmegaConf.is_list(value):
        return [_as_text(item) for item in value]
    return None if value is None else str(value).replace(_DOLLAR, "$")


def escape(value: Any, kind: Any) -> Any:
    """The inverse of `_for_omegaconf`: write a value so that nothing is substituted in it."""
    if isinstance(value, list):
        return [escape(item, kind) for item in value]
    if isinstance(value, dict):
        if schema.is_section(kind):
            return {name: escape(x, schema.type_of(kind, name)) for name, x in value.items()}
        return {name: escape(item, get_args(kind)[1]) for name, item in value.items()}
    if not isinstance(value, str) or mentions(kind, Verbatim):
        return value
    return value.replace("$", "$$") if mentions(kind, Path) else value.replace("${", "$${")
