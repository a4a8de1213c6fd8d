"""A program written against a release must keep working. kept/names-*.txt list the names."""

import argparse
import inspect
import pkgutil
import re
import sys

import pytest

from hpc import catalog, old_names
from hpc.settings import schema
from tests.driver import ROOT, run
from train.recipe import TrainingRecipe


def released(kind):
    text = "".join(file.read_text() for file in ROOT.glob("tests/kept/names-*.txt"))
    found = re.findall(rf"(?m)^{kind} (\S+) ?(.*)", text)
    assert found
    return found


def test_every_command_takes_its_flags():
    for name, flags in released("command"):
        parser = argparse.ArgumentParser()
        catalog.load(catalog.COMMANDS[name][0]).add_arguments(parser)
        assert set(flags.split()) <= set(parser._option_string_actions), name


def test_every_key_and_recipe_exists():
    assert {key for key, _ in released("key")} <= set(schema.all_keys(TrainingRecipe))
    assert all((catalog.BUNDLED_RECIPES / name).exists() for name, _ in released("recipe"))


def check_calls(function, arguments):
    """Call by position and by name, with all of the arguments and with only the required ones."""
    signature = inspect.signature(function)
    by_position, _, by_name = (part.split() for part in arguments.strip("()").partition("*"))
    names = [word.rstrip("=") for word in by_position]
    assert list(signature.bind_partial(*names).arguments)[: len(names)] == names
    signature.bind(*names, **{word.rstrip("="): None for word in by_name})
    required = [word for word in by_position if "=" not in word]
    signature.bind(*required, **{word: None for word in by_name if "=" not in word})


def test_every_function_and_class_is_there_and_takes_its_arguments():
    broken = []
    for name, arguments in released("python"):
        try:
            found = pkgutil.resolve_name(name)
            if arguments:
                check_calls(found, arguments)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            broken.append(f"{name} {arguments}: {error!r}")
    assert broken == []


@pytest.mark.slow
def test_an_old_path_is_the_new_module_and_can_be_run():
    code = "import train.learner as old, train.learning.learner as new; assert old is new"
    run([sys.executable, "-c", code])
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    assert run([sys.executable, "-m", "train.bandwidth", "cpu"], env=alone).endswith("0.0\n")


def test_nothing_of_ours_imports_by_an_old_path():
    folders = (*catalog.PACKAGES, "benchmarks", "docs", "tests")
    files = [file for top in folders for file in (ROOT / top).rglob("*.[pm][yd]")]
    used = []
    for file in files:
        text = file.read_text() if str(file) != __file__ else ""
        paths = re.findall(r"(?:from|import) (\w+\.\w+)", text)
        for package, names in re.findall(r"from (\w+) import ([\w, ]+)", text):
            paths += [f"{package}.{name.strip()}" for name in names.split(",")]
        used += [(file.name, path) for path in paths if path in old_names.MODULES]
    assert used == []
