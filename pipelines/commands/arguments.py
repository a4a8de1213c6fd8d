"""Arguments that several commands share."""

import argparse
from collections.abc import Sequence
from typing import Any

from hpc import catalog
from hpc.settings import recipe, values
from pipelines.config import Location


def add_source(parser: argparse.ArgumentParser, metavar: str) -> None:
    def location(text: str) -> Location:
        found: Location = values.convert(metavar, text, Location)
        return found

    add = parser.add_argument
    add("source", metavar=metavar, type=location, help="anything that data.path takes")
    add("--split", choices=("train", "val"), default="train", help="the set's part to read (train)")


def settings_for(location: Location, overrides: Sequence[str]) -> Any:
    """Return the default recipe, for a command that reads the images at a location."""
    path = [f"data.path={str(location).replace('$', '$$')}"]
    return recipe.load(str(catalog.BUNDLED_RECIPES / catalog.DEFAULT_RECIPE), [*path, *overrides])
