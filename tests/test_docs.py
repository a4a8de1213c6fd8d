import re
import runpy

import pytest

from hpc import catalog, schema
from tests.driver import ROOT
from train.config import TrainingRecipe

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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert set(re.findall(r"-m hpc[ .](\w+)", text)) <= set(catalog.COMMANDS)
    sections = "|".join(schema.field_types(TrainingRecipe))
    keys = set(re.findall(rf"(?<![\w./-])((?:{sections})\.(?!py\b|json|md\b|conf\b)\w+)", text))
    assert keys <= set(schema.all_keys(TrainingRecipe))
