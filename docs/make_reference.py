"""Write docs/reference/keys.md from the recipe's dataclasses: python docs/make_reference.py"""

import ast
import inspect
import json
import textwrap
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from hpc.settings import schema
from hpc.settings.values import describe
from train import methods
from train.settings.config import METHODS
from train.settings.eval_config import EvalSet
from train.settings.recipe import TrainingRecipe

PAGE = Path(__file__).parent / "reference/keys.md"
HEADING = """\
# Recipe keys

Generated from the dataclasses by `python docs/make_reference.py`. These are the defaults, which
suit ResNet-50 on photographs. The bundled `simclr.yaml` changes some for the demo set.
[Recipes](../guides/recipes.md) explains how to set them.
"""


def field_docs(section: type) -> dict[str, str]:
    """A field that a subclass only gives another default keeps its parent's text."""
    docs = {}
    for cls in reversed(section.__mro__[:-1]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
        docs |= {
            field.target.id: " ".join(doc.value.value.split())
            for field, doc in pairwise(definition.body)
            if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
        }
    return docs


def table(title: str, name: str, section: type, but: Collection[str] = ()) -> list[str]:
    lines = [f"{title}\n", "| key | default | takes | meaning |", "| --- | --- | --- | --- |"]
    docs, kinds = field_docs(section), schema.field_types(section)
    required = dict.fromkeys(schema.required_keys(section), Path())
    for key, value in schema.flatten(section(**required)).items():
        default = "unset" if value in (None, [], {}) else f"`{json.dumps(value)}`".replace('"', "")
        default = "none: it must be given" if key in required else default
        if key in but:
            continue
        lines.append(f"| `{name}.{key}` | {default} | {describe(kinds[key])} | {docs[key]} |")
    return [*lines, ""]


def page() -> str:
    lines = [HEADING]
    for name, section in schema.field_types(TrainingRecipe).items():
        if schema.is_section(section):
            lines += table(f"## {name}", name, section)
        if name == "eval":
            shared = [
                x for x in schema.field_types(EvalSet) if x not in vars(EvalSet)["__annotations__"]
            ]
            listed = ", ".join(f"`{key}`" for key in shared)
            title = (
                f"### eval.sets.NAME\n\nA set also takes these keys of [`data`](#data): {listed}."
            )
            lines += table(title, "eval.sets.NAME", EvalSet, but=shared)
    lines.append("## method\n")
    for name in METHODS:
        if schema.field_types(section := methods.bundled(name).Config):
            lines += table(f"### {name}", "method", section)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
