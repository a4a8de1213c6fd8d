import argparse
import ast
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from hpc import catalog
from hpc.settings import schema, yaml_reader
from tests.driver import EXACT, ROOT, blocks, hpc, photo_folder
from train.settings.recipe import TrainingRecipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_is_up_to_date():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "run python docs/make_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_keys_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in [
                re.sub(r"[?,]", "", each).lower().replace(" ", "-") for each in headings
            ]
    assert set(re.findall(r"-m hpc[ .](\w+)", text)) <= set(catalog.COMMANDS)
    sections = "|".join(schema.field_types(TrainingRecipe).keys() - {"method"})
    others = r"py\b|json|md\b|conf\b|index\b|fc\b|load_state_dict|shape\b|device\)"
    prose = re.sub(r"(?m)^error: .*", "", text)
    keys = set(re.findall(rf"(?<![\w./-])((?:{sections})\.(?!{others})\w+)", prose))
    modules = {f"train.{path.stem}" for path in (ROOT / "train").iterdir()}
    assert keys <= set(schema.all_keys(TrainingRecipe)) | modules
    for name in re.findall(r"`((?:hpc|pipelines|train|tests|slurm)/[\w/.-]+)`", text):
        assert (ROOT / name).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_command_lines_parse(page):
    text = page.read_text().replace("\\\n", "")
    for name, rest in re.findall(r"python -m hpc[ .](\w+) ([^`\n]+)", text):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        catalog.load(catalog.COMMANDS[name][0]).add_arguments(parser)
        words = shlex.split(rest, comments=True)
        given = getattr(parser.parse_intermixed_args(words), "overrides", [])
        yaml_reader.from_overrides([word for word in given if word != "key=value"], TrainingRecipe)


def strings_in(file):
    """Yield the strings that a module can print. Comments and docstrings are not among them."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node not in docstrings
        ):
            yield node.value


def test_the_messages_to_look_up_are_ones_that_we_give():
    files = (file for package in catalog.PACKAGES for file in (ROOT / package).rglob("*.py"))
    # The diagnosis only searches for our messages.
    source = "\n".join(
        text for file in files if file.stem != "diagnosis" for text in strings_in(file)
    )
    messages = re.findall(r"(?m)^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []


def test_the_example_of_choosing_where_to_look_runs():
    names = {}
    exec(*blocks("foveation.md", "python"), names)
    assert names["glimpse"].shape == (8, 15, 30, 30)


@pytest.mark.slow
def test_a_source_and_a_profile_each_take_one_file_and_one_line():
    for package in catalog.PACKAGES:
        shutil.copytree(ROOT / package, Path("code", package))
    _, *sources = blocks("extending.md", "python")  # test_every_method.py runs the first.
    for source, diff in zip(sources, blocks("extending.md", "diff"), strict=True):
        Path("code", source.splitlines()[0].removeprefix("# ")).write_text(source)
        name, old, new = (line.lstrip("-+ ") for line in diff.splitlines())
        text = Path("code", name).read_text()
        assert text.count(old) == 1
        Path("code", name).write_text(text.replace(old, new))
    files = sorted(photo_folder("photos", 16).iterdir())
    Path("set.manifest").write_text("".join(json.dumps({"file": str(f)}) + "\n" for f in files))

    env = {"PYTHONPATH": str(Path("code").absolute())}
    words = [*EXACT, "cluster.launcher=local", "train.device=cpu", "nccl.profile=lossless"]
    listed = ["data.path=set.manifest", "train.batch_size=15", "cluster.tasks_per_node=1"]
    assert "on 16 images" in hpc("submit", *words, *listed, env=env)
    assert "\n106\n" in hpc("submit", *words, "run.command=[printenv, NCCL_IB_TC]", env=env)
