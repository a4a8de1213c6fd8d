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

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def name_of(page):
    return str(page.relative_to(ROOT))


def test_the_reference_is_up_to_date():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "run python docs/make_reference.py"


def links_in(page):
    """Yield the file and the anchor of each link that stays in the repository."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors_in(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links_in(page):
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links_in(readme)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_keys_and_files_exist(page):
    text = page.read_text()
    assert set(re.findall(r"-m hpc[ .](\w+)", text)) <= set(catalog.COMMANDS)
    sections = "|".join(schema.field_types(TrainingRecipe).keys() - {"method"})
    others = r"layout\b|py\b|json|md\b|conf\b|index\b|fc\b|load_state_dict|shape\b|device\)"
    prose = re.sub(r"(?m)^error: .*", "", text)
    keys = set(re.findall(rf"(?<![\w./-])((?:{sections})\.(?!{others})\w+)", prose))
    modules = {f"train.{path.stem}" for path in (ROOT / "train").iterdir()}
    assert keys <= set(schema.all_keys(TrainingRecipe)) | modules
    for name in re.findall(r"`((?:hpc|pipelines|train|tests|slurm)/[\w/.-]+)`", text):
        assert (ROOT / name).exists()


def command_lines_in(page):
    """Return the name and the arguments of each command that the page shows."""
    return re.findall(r"-m hpc[ .](\w+)([^`\n]*)", page.read_text().replace("\\\n", ""))


def test_every_command_for_users_is_shown():
    shown = {name for page in PAGES for name, _ in command_lines_in(page)}
    run_by_jobs = {"guard", "finish", "checkup"}
    assert shown == set(catalog.COMMANDS) - run_by_jobs


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_command_lines_parse(page):
    lines = command_lines_in(page)
    if page.parent.name in ("tutorials", "guides"):
        assert lines, "a tutorial or a guide shows at least one command"
    for name, rest in lines:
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
    messages = re.findall(r"(?m)^\| `(.*?)` \|", (ROOT / "docs/reference/errors.md").read_text())
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []


def test_the_example_of_choosing_where_to_look_runs():
    names = {}
    exec(*blocks("guides/foveation.md", "python"), names)
    assert names["glimpse"].shape == (8, 15, 30, 30)


@pytest.mark.slow
def test_a_source_and_a_profile_each_take_one_file_and_one_line():
    for package in catalog.PACKAGES:
        shutil.copytree(ROOT / package, Path("code", package))
    _, *sources = blocks("guides/extending.md", "python")  # test_every_method.py runs the first.
    for source, diff in zip(sources, blocks("guides/extending.md", "diff"), strict=True):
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
