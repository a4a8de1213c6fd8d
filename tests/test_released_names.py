"""A program written against a release must keep working. kept/names-*.txt list the names."""

import argparse
import re

from hpc import catalog
from hpc.settings import schema
from tests.driver import ROOT
from train.settings.recipe import TrainingRecipe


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
